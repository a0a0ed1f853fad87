//! Sorting a chunk's slots by expert.

use std::ops::Range;

use tilehone_core::ExpertFilter;

use crate::workspace::even_part;

/// The local expert of each id, if it has one.
pub fn local_experts(filter: ExpertFilter, table: &[i32], experts: usize) -> Vec<Option<usize>> {
    let mut next = 0..experts;
    match filter {
        ExpertFilter::None => next.map(Some).collect(),
        ExpertFilter::Mask(_) => table.iter().map(|&kept| if kept == 0 { None } else { next.next() }).collect(),
        ExpertFilter::Map(_) => table.iter().map(|&local| local.try_into().ok().filter(|e| *e < experts)).collect(),
    }
}

/// The expert of each row of a masked call that is within its count.
pub fn masked_ids(counts: &[i32], capacity: usize) -> Vec<i32> {
    let rows = |count: i32| usize::try_from(count).unwrap_or(0).min(capacity);
    (0..).zip(counts).flat_map(|(expert, &count)| std::iter::repeat_n(expert, rows(count))).collect()
}

/// A slot is one column of one token's routing. Its place is its index among the slots that lead to an expert, once
/// those are sorted by expert; the intermediate and the experts' outputs have a row per place.
pub struct Routing {
    /// The slot at each place.
    pub slots: Vec<usize>,
    /// The place of each slot.
    pub places: Vec<Option<usize>>,
    /// Each tile's expert and places, in order.
    pub tiles: Vec<(usize, Range<usize>)>,
}

impl Routing {
    pub fn new(ids: &[i32], local: &[Option<usize>], block_m: usize) -> Self {
        let expert_of = |id: i32| *local.get(usize::try_from(id).ok()?)?;
        let mut routed: Vec<_> =
            ids.iter().enumerate().filter_map(|(slot, &id)| Some((expert_of(id)?, slot))).collect();
        routed.sort_unstable();
        let (mut places, mut tiles, mut start) = (vec![None; ids.len()], Vec::new(), 0);
        for (place, &(_, slot)) in routed.iter().enumerate() {
            places[slot] = Some(place);
        }
        for group in routed.chunk_by(|left, right| left.0 == right.0) {
            for tile in group.chunks(even_part(group.len(), block_m)) {
                tiles.push((tile[0].0, start..start + tile.len()));
                start += tile.len();
            }
        }
        Self { slots: routed.into_iter().map(|(_, slot)| slot).collect(), places, tiles }
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use tilehone_core::reference::local_expert;

    use super::*;

    proptest! {
        #[test]
        fn every_routed_slot_is_in_one_tile_of_its_own_expert(
            ids in vec(-2..14, 0..200),
            table in vec(-1..8, 12),
            filter in prop::sample::select(vec![ExpertFilter::None, ExpertFilter::Mask(12), ExpertFilter::Map(12)]),
            block_m in 1..20usize,
        ) {
            let routing = Routing::new(&ids, &local_experts(filter, &table, 6), block_m);
            let mut served = vec![None; ids.len()];
            for (expert, places) in routing.tiles {
                prop_assert!((1..=block_m).contains(&places.len()));
                for place in places {
                    prop_assert_eq!(routing.places[routing.slots[place]], Some(place));
                    prop_assert_eq!(served[routing.slots[place]].replace(expert), None);
                }
            }
            prop_assert_eq!(served, ids.iter().map(|&id| local_expert(filter, &table, 6, id)).collect::<Vec<_>>());
        }
    }
}
