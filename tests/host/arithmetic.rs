//! The promises of docs/arithmetic.md that concern whole collectives.

use crate::{options, ranks};
use bytemuck::{Pod, Zeroable, cast_slice};
use ccl::raw::{Call, Collective};
use ccl::{Communicator, DataType, Element, Op, Result, bf16, f16};
use ccl_core::algorithms::serving;
use ccl_core::kernel::{Form, Reduction, Source};
use rand::{Rng, SeedableRng, rngs::SmallRng};

fn averages<T: Element + PartialEq + std::fmt::Debug>(comm: &Communicator, from: fn(f32) -> T) -> Result<()> {
    for count in 1..=130 {
        let mut values: Vec<_> = (0..count).map(|at| from((at + 3 * comm.rank()) as f32)).collect();
        comm.allreduce(&mut values, Op::Avg)?;
        assert_eq!(values, (0..count).map(|at| from(at as f32 + 1.5)).collect::<Vec<_>>());
    }
    Ok(())
}

#[test]
fn average_divides_once() {
    ranks(options(), 2, |comm| {
        averages(comm, |value| value)?;
        averages(comm, f16::from_f32)?;
        averages(comm, bf16::from_f32)
    });
}

fn with_every_algorithm(size: usize, body: impl Fn(&Communicator) -> Result<()> + Sync) {
    for name in serving(Collective::Allreduce).map(|algorithm| algorithm.name).chain(["auto"]) {
        println!("by {name}");
        ranks(options().set("CCL_ALLREDUCE", name), size, &body);
    }
}

#[test]
fn narrow_floats_round_once_in_any_order() {
    with_every_algorithm(3, |comm| {
        for (large_at, count) in [(0, 1), (1, 1), (2, 1), (comm.completed_calls() as usize % 3, 1 << 20)] {
            let mut values = vec![bf16::from_f32(if comm.rank() == large_at { 256.0 } else { 1.0 }); count];
            comm.allreduce(&mut values, Op::Sum)?;
            assert!(values == vec![bf16::from_f32(258.0); count]);
        }
        Ok(())
    });
}

#[test]
fn averages_do_not_overflow_on_the_way() {
    with_every_algorithm(5, |comm| {
        let mut bytes = [i8::MAX, i8::MIN, -(comm.rank() as i8) % 2];
        let (mut longs, mut halves) = (vec![u64::MAX - comm.rank() as u64; 20_000], [f16::MAX]);
        comm.allreduce(&mut bytes, Op::Avg)?;
        comm.allreduce(&mut longs, Op::Avg)?;
        comm.allreduce(&mut halves, Op::Avg)?;
        assert_eq!((bytes, halves), ([i8::MAX, i8::MIN, 0], [f16::MAX]));
        assert!(longs == vec![u64::MAX - 2; 20_000]);
        Ok(())
    });
}

#[test]
fn each_rank_has_its_own_factor() {
    let halved = ranks(options(), 2, |comm| {
        let mut value = [bf16::from_f32(1.0 + comm.rank() as f32)];
        comm.allreduce(&mut value, Op::PreMulSum(0.5)).map(|()| value[0].to_f32())
    });
    assert_eq!(halved, [1.5; 2]);
    with_every_algorithm(3, |comm| {
        for (count, scale) in [(1, 1.0), (1, 2.0), (70_001, 1.0)] {
            let mut values = vec![f16::from_f32(10f32.powi(comm.rank() as i32)); count];
            comm.allreduce(&mut values, Op::PreMulSum(scale * (1 + comm.rank()) as f64))?;
            assert!(values == vec![f16::from_f64(321.0 * scale); count]);
        }
        Ok(())
    });
}

#[test]
fn nan_wins_and_zeroes_are_ordered() {
    with_every_algorithm(4, |comm| {
        let mine = |at| if at == comm.rank() { f32::from_bits(0xffc0_1234) } else { 1.0 };
        let zero = if comm.rank() == 2 { -0.0 } else { 0.0 };
        for (op, expected_zero) in [(Op::Min, -0.0f32), (Op::Max, 0.0)] {
            let mut values = [mine(0), mine(1), mine(2), mine(3), zero];
            comm.allreduce(&mut values, op)?;
            assert_eq!(
                values.map(f32::to_bits),
                [0x7fc0_0000, 0x7fc0_0000, 0x7fc0_0000, 0x7fc0_0000, expected_zero.to_bits()]
            );
        }
        Ok(())
    });
}

/// Values of very different sizes, whose sum depends on the order.
fn touchy(rank: usize, count: usize) -> Vec<f32> {
    let mut random = SmallRng::seed_from_u64(rank as u64);
    (0..count).map(|_| random.random_range(-1.0..1.0) * 2f32.powi(random.random_range(-12..12))).collect()
}

#[test]
fn bits_do_not_depend_on_size_place_fusion_or_workers() {
    const COUNT: usize = 300_000;
    for (size, workers) in [(3, "1"), (5, "3"), (9, "1")] {
        let inputs: Vec<_> = (0..size).map(|rank| touchy(rank, COUNT)).collect();
        let in_order = |inputs: &mut dyn Iterator<Item = &Vec<f32>>| {
            inputs
                .cloned()
                .reduce(|sums, next| sums.iter().zip(next).map(|(sum, next)| sum + next).collect())
                .unwrap()
        };
        let expected = in_order(&mut inputs.iter());
        assert!(expected != in_order(&mut inputs.iter().rev()), "the inputs do not test the order");
        ranks(options().set("CCL_WORKER_COUNT", workers), size, |comm| {
            let input = &inputs[comm.rank()];
            for range in [0..COUNT, 1..2, 7..300, 1000..5001, 33..70_000] {
                let mut values = input[range.clone()].to_vec();
                comm.allreduce(&mut values, Op::Sum)?;
                assert!(values == expected[range.clone()], "allreduce of {range:?}");
                comm.reduce_into(&input[range.clone()], &mut values, Op::Sum, 1)?;
                assert!(values == expected[range.clone()], "reduce of {range:?}");
            }
            let mut part = vec![0.0; 9000];
            comm.reduce_scatter_into(&input[..9000 * size], &mut part, Op::Sum)?;
            assert!(part == expected[9000 * comm.rank()..][..9000]);
            let mut pieces = input[..20_000].to_vec();
            comm.group(|group| pieces.chunks_mut(77).try_for_each(|piece| group.allreduce(piece, Op::Sum)))?;
            assert!(pieces == expected[..20_000]);
            Ok(())
        });
    }
}

#[test]
fn all_ranks_and_runs_get_the_same_bits_from_any_algorithm() {
    for algorithm in serving(Collective::Allreduce) {
        let run = || {
            ranks(options().set("CCL_ALLREDUCE", algorithm.name), 6, |comm| {
                let mut values = touchy(comm.rank(), 30_000);
                comm.allreduce(&mut values, Op::Sum).map(|()| values)
            })
        };
        let results = [run(), run()].concat();
        assert!(results.iter().all(|result| *result == results[0]), "{}", algorithm.name);
    }
}

/// The kernels are tested on their own; this shows that collectives hand them the right operands.
#[test]
fn every_type_and_operator_is_one_reduction_in_rank_order() {
    let ops =
        [Op::Sum, Op::Prod, Op::Min, Op::Max, Op::Avg, Op::PreMulSum(3.0), Op::BitAnd, Op::BitOr, Op::BitXor];
    let bytes = |rank: usize| {
        (0..8001).scan(SmallRng::seed_from_u64(rank as u64), |random, _| Some(random.random())).collect()
    };
    let inputs: [Vec<u8>; 3] = std::array::from_fn(bytes);
    ranks(options(), 3, |comm| {
        for (dtype, op) in DataType::built_in().flat_map(|dtype| ops.iter().map(move |op| (dtype, op))) {
            let Ok(reduction) = Reduction::new(dtype, op, 3) else { continue };
            for count in [5, 8000 / dtype.size()] {
                // Starting at 1, the buffers are not even aligned.
                let (mut expected, mut got) =
                    (vec![0u8; count * dtype.size()], vec![0u8; count * dtype.size()]);
                let sources =
                    inputs.each_ref().map(|input| Source { data: input[1..].as_ptr(), form: Form::Raw });
                let call = Call::new(
                    Collective::Allreduce,
                    sources[comm.rank()].data,
                    got.as_mut_ptr(),
                    count,
                    dtype,
                );
                // SAFETY: all buffers hold `count` elements.
                unsafe {
                    reduction.combine(&sources, &[expected.as_mut_ptr()], Form::Final, count, false)?;
                    comm.run(&call.with_op(op.clone()))?;
                }
                assert!(got == expected, "{op} of {count} {dtype}");
            }
        }
        Ok(())
    });
}

#[test]
fn a_users_own_type_and_function() {
    #[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
    #[repr(C)]
    struct Digits([u32; 3]);
    impl Element for Digits {
        const TYPE: DataType = DataType::Opaque(12);
    }
    let append = |shift: u32| {
        Op::custom(move |total: &mut [Digits], next| {
            let pairs = bytemuck::cast_slice_mut::<_, u32>(total).iter_mut().zip(cast_slice::<_, u32>(next));
            pairs.for_each(|(total, next)| *total = *total * shift + next);
        })
    };
    ranks(options(), 3, |comm| {
        for (count, shift, expected) in [(1, 10, 123), (1, 100, 10203), (50_001, 10, 123)] {
            let mut values = vec![Digits([comm.rank() as u32 + 1; 3]); count];
            comm.allreduce(&mut values, append(shift))?;
            assert!(values == vec![Digits([expected; 3]); count]);
        }
        Ok(())
    });
}

#[test]
#[cfg(target_arch = "x86_64")]
fn flush_to_zero_changes_nothing_and_is_kept() {
    const FLUSHING: u32 = 0x1f80 | 0x8040;
    let swap_mode = |new: u32| {
        let mut old = 0u32;
        // SAFETY: no Rust float arithmetic runs on this thread while the mode is changed.
        unsafe { std::arch::asm!("stmxcsr [{}]", "ldmxcsr [{}]", in(reg) &raw mut old, in(reg) &new) };
        old
    };
    ranks(options().set("CCL_WORKER_COUNT", "2"), 2, |comm| {
        for count in [1, 400_000] {
            let mut values = vec![f32::from_bits(3); count];
            let before = swap_mode(FLUSHING);
            let result = comm.allreduce(&mut values, Op::Sum);
            assert_eq!(swap_mode(before) & !0x3f, FLUSHING);
            result?;
            assert!(cast_slice::<_, u32>(&values) == vec![6; count]);
        }
        Ok(())
    });
}
