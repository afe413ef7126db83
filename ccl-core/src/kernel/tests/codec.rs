//! The narrow wire formats against their promises, on every set.

use super::{available_sets, hard_values};
use crate::kernel::{Codec, StandardFloatMode, isa::Isa};
use crate::{DataType, Wire};
use half::{bf16, f16};
use rand::{Rng, SeedableRng, rngs::SmallRng};

fn round_trip(codec: Codec, plain: &[u8]) -> (Vec<u8>, Vec<u8>) {
    let (mode, count) = (StandardFloatMode::enter(), plain.len() / codec.width());
    // A byte more than is needed, as a guard.
    let (mut encoded, mut decoded) = (vec![0xa5; codec.bytes(count) + 1], vec![0xa5; plain.len() + 1]);
    // SAFETY: the buffers have those lengths.
    unsafe {
        codec.encode(&mode, plain.as_ptr(), encoded.as_mut_ptr(), count);
        codec.decode(&mode, encoded.as_ptr(), decoded.as_mut_ptr(), count);
    }
    assert_eq!([encoded.pop(), decoded.pop()], [Some(0xa5); 2]);
    (encoded, decoded)
}

fn numbers(bytes: &[u8], dtype: DataType) -> Vec<f64> {
    let number = |bytes: &[u8]| match dtype {
        DataType::F32 => bytemuck::pod_read_unaligned::<f32>(bytes).into(),
        DataType::F16 => bytemuck::pod_read_unaligned::<f16>(bytes).to_f64(),
        _ => bytemuck::pod_read_unaligned::<bf16>(bytes).to_f64(),
    };
    bytes.chunks(dtype.size()).map(number).collect()
}

#[test]
fn a_crossing_keeps_its_bound_and_a_second_changes_nothing() {
    let mut random = SmallRng::seed_from_u64(1);
    let int8 = [DataType::F32, DataType::F16, DataType::BF16].map(|dtype| (Wire::Int8, dtype));
    for (wire, dtype) in int8.into_iter().chain([(Wire::Bf16, DataType::F32)]) {
        for case in 0..1500 {
            let mut plain = hard_values(&mut random, dtype.size(), case % 100);
            // Every magnitude in turn, from the subnormals up to the largest.
            if random.random() {
                let tops = plain.iter_mut().skip(dtype.size() - 1).step_by(dtype.size());
                tops.for_each(|top| *top = *top & 0x80 | (case % 128) as u8);
            }
            let codec = Codec::with_isa(Isa::Portable, wire, dtype).unwrap();
            let (encoded, decoded) = round_trip(codec, &plain);
            assert_eq!(round_trip(codec, &decoded).1, decoded);
            for isa in available_sets() {
                let other = round_trip(Codec::with_isa(isa, wire, dtype).unwrap(), &plain);
                assert!(other.0 == encoded && other.1 == decoded, "{isa:?}");
            }
            let (before, after) = (numbers(&plain, dtype), numbers(&decoded, dtype));
            for (before, after) in before.chunks(Codec::BLOCK).zip(after.chunks(Codec::BLOCK)) {
                let largest =
                    before.iter().filter(|it| it.is_finite()).fold(0f64, |all, it| all.max(it.abs()));
                for (&before, &after) in before.iter().zip(after) {
                    let bound = if wire == Wire::Int8 { largest / 126.0 } else { before.abs() / 256.0 };
                    let is_near = (before - after).abs() <= bound.max(2f64.powi(-127));
                    let is_kept = before == after || before.is_nan() && after.is_nan();
                    assert!(
                        is_kept || before.is_finite() && is_near,
                        "{dtype} by {wire}: {before} became {after}"
                    );
                }
            }
        }
    }
}

#[test]
fn the_largest_values_stay_finite() {
    for wire in [Wire::Bf16, Wire::Int8] {
        let codec = Codec::new(wire, DataType::F32).unwrap();
        let decoded = round_trip(codec, bytemuck::cast_slice(&[f32::MAX, f32::MIN])).1;
        assert!(numbers(&decoded, DataType::F32).iter().all(|it| (3.38e38..3.41e38).contains(&it.abs())));
    }
}
