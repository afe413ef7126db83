//! Every instruction set, placement and way of splitting a reduction gives the portable kernels' bits.

use super::*;
use crate::kernel::{copy, fetch};
use rand::SeedableRng;

fn any_placement(random: &mut SmallRng, sources: usize) -> Placement {
    Placement {
        misalignment: [0, 16, 8, random.random_range(0..64)][random.random_range(0..4)],
        more_destinations: random.random_range(0..3),
        in_place: random.random_bool(0.5).then(|| random.random_range(0..sources)),
        stream: random.random_bool(0.3),
    }
}

#[test]
fn every_set_matches_the_portable_one() {
    let random = &mut SmallRng::seed_from_u64(1);
    for (dtype, op) in DataType::built_in().flat_map(|t| operators(t).into_iter().map(move |op| (t, op))) {
        let counts = (0..=130).chain([255, 256, 257, 511, 1025, 4099]);
        // Two sources have kernels of their own.
        for (count, is_pair) in counts.flat_map(|count| [(count, true), (count, false)]) {
            let ranks = if is_pair { 2 } else { [1, 3, 4, 5, 8, 11][random.random_range(0..6)] };
            let inputs: Vec<_> = (0..ranks).map(|_| hard_values(random, dtype.size(), count)).collect();
            let raw: Vec<_> = inputs.iter().map(|bytes| (Form::Raw, &bytes[..])).collect();
            let portable = Reduction::with_isa(Isa::Portable, dtype, &op, ranks).unwrap();
            let expected = combine(&portable, &raw, Form::Final, Placement::default());

            for isa in available_sets() {
                let reduction = Reduction::with_isa(isa, dtype, &op, ranks).unwrap();
                let placement = any_placement(random, ranks);
                let case = format!("{isa:?}, {op} of {ranks} x {count} {dtype}, {placement:?}");
                assert!(combine(&reduction, &raw, Form::Final, placement) == expected, "{case}");

                // Partials cross between sets, as they do between hosts.
                let (maker, taker) =
                    if random.random() { (&reduction, &portable) } else { (&portable, &reduction) };
                let (head, tail) = raw.split_at(random.random_range(1..=ranks));
                let partial = combine(maker, head, Form::Partial, any_placement(random, head.len()));
                let last = combine(maker, &raw[ranks - 1..], Form::Partial, any_placement(random, 1));
                let mut mixed = [&[(Form::Partial, &partial[..])], tail].concat();
                if !tail.is_empty() && random.random() {
                    mixed[tail.len()] = (Form::Partial, &last);
                }
                let placement = any_placement(random, mixed.len());
                assert!(combine(taker, &mixed, Form::Final, placement) == expected, "split: {case}");
            }
        }
    }
}

#[test]
fn copies_are_exact_at_any_length_and_alignment() {
    let random = &mut SmallRng::seed_from_u64(2);
    for bytes in (0..600).chain([4095, 4096, 4097, 70_001]) {
        let mut content = vec![0; bytes];
        random.fill(&mut content[..]);
        for (way, stream) in [copy, fetch].into_iter().flat_map(|way| [(way, false), (way, true)]) {
            let mut source = Guarded::new(&content, random.random_range(0..64));
            let mut copies = [0, 1].map(|_| Guarded::new(&vec![0; bytes], random.random_range(0..64)));
            let destinations = [copies[0].pointer(), source.pointer(), copies[1].pointer()];
            // SAFETY: each buffer holds `bytes` bytes.
            unsafe { way(source.pointer(), &destinations, bytes, stream) };
            assert!(copies.iter().chain([&source]).all(|buffer| buffer.content() == content), "{bytes}");
        }
    }
}

#[test]
fn long_copies_are_exact_at_every_distance_within_a_page() {
    const BYTES: usize = 4100;
    let mut original = vec![0; 4 * 4096];
    SmallRng::seed_from_u64(3).fill(&mut original[..]);
    for to in (2 * 4096 - 70)..(2 * 4096 + 70) {
        let (mut memory, mut expected) = (original.clone(), original.clone());
        expected.copy_within(..BYTES, to);
        let start = memory.as_mut_ptr();
        // SAFETY: both ranges lie within `memory`, apart from each other.
        unsafe { copy(start, &[start.add(to)], BYTES, false) };
        assert!(memory == expected, "to {to}");
    }
}

#[test]
fn nothing_is_touched_at_count_zero() {
    let custom = Op::custom_bytes(|_, _| panic!("called for nothing"));
    let sources = [Source { data: std::ptr::null(), form: Form::Raw }; 2];
    let nowhere = [std::ptr::null_mut()];
    for (dtype, op) in [(DataType::F32, Op::Sum), (DataType::I8, Op::Avg), (DataType::F32, custom)] {
        let reduction = Reduction::new(dtype, &op, 2).unwrap();
        // SAFETY: there is no element to reach.
        unsafe { reduction.combine(&sources, &nowhere, Form::Final, 0, true) }.unwrap();
    }
    // SAFETY: there is no byte to reach.
    unsafe { copy(std::ptr::dangling(), &nowhere, 0, true) };
}
