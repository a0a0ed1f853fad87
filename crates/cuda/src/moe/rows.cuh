// How the intermediate and the results lie in memory. Each is in planes with an entry per sorted row, so that a tile's
// share of a plane is one run, which a single bulk copy moves to or from shared memory.
#pragma once
#include "prelude.cuh"

// A plane of the intermediate has 128 bytes of each row, with wgmma's swizzle counted from the first row of its tile.
INLINE u32 swizzle_of(u32 row_in_tile) { return row_in_tile % 8 * 16; }

// A plane of results has one tile of 256 columns. Odd rows trade each 64 bytes with their neighbours, which keeps two
// rows apart in the banks of shared memory.
constexpr u32 RESULT_BYTES = 512;
INLINE u32 result_at(u32 row, u32 byte) { return row * RESULT_BYTES + (byte ^ row % 2 * 64); }
