// The routing of a masked call, in which each expert has `capacity` rows, and a count of those that are in use.
// Rows keep their places throughout, so a row is also a token.
#pragma once
#include "routing.cuh"

// Rows of a chunk of tokens.
struct Span {
  u32 first, rows;
};

struct RowMask {
  const u32* counts;  // null unless the call is masked
  u32 capacity;
  u32 first_token, token_count;  // the chunk
  u32 padding;

  INLINE Span of_expert(u32 expert) const {
    const int start = int(expert * capacity) - int(first_token);
    const int end = start + min(max(int(load_fresh(counts + expert)), 0), int(capacity));
    auto within = [&](int row) -> u32 { return min(max(row, 0), int(token_count)); };
    return {within(start), within(end) - within(start)};
  }
  INLINE bool has(u32 row) const {
    const Span span = of_expert((first_token + row) / capacity);
    return row - span.first < span.rows;
  }
};
