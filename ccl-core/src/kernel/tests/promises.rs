//! The rules of docs/arithmetic.md, each by example.

use super::*;
use crate::{Element, ErrorKind, F8E4M3, F8E5M2, kernel::float_mode::register};
use half::{bf16, f16};
use rand::SeedableRng;
use std::fmt::Debug;

/// Each rank holds one value throughout, in a buffer long enough to reach every size of group.
#[track_caller]
fn check<T: Element + Debug>(op: Op, ranks: &[T], expected: T) {
    const COUNT: usize = 128 + 32 + 7;
    let inputs: Vec<_> = ranks.iter().map(|&value| [value; COUNT]).collect();
    let raw: Vec<_> = inputs.iter().map(|values| (Form::Raw, bytemuck::cast_slice(&values[..]))).collect();
    for isa in available_sets() {
        let reduction = Reduction::with_isa(isa, T::TYPE, &op, ranks.len()).unwrap();
        for got in combine(&reduction, &raw, Form::Final, Placement::default()).chunks(size_of::<T>()) {
            assert_eq!(got, bytemuck::bytes_of(&expected), "{isa:?}: {op} of {ranks:?} is {expected:?}");
        }
    }
}

#[test]
fn narrow_floats_round_once() {
    for order in [[256.0, 1.0, 1.0], [1.0, 256.0, 1.0], [1.0, 1.0, 256.0]] {
        check(Op::Sum, &order.map(bf16::from_f32), bf16::from_f32(258.0));
    }
    check(Op::Sum, &[2048.0, 1.0, 1.0].map(f16::from_f32), f16::from_f32(2050.0));
    check(Op::Avg, &[f16::MAX; 3], f16::MAX);
    check(Op::Prod, &[1024.0, 1024.0, 0.03125].map(f16::from_f32), f16::from_f32(32768.0));
    // 16 + 1 + 1 = 18, and 8 + 1 + 1 = 10.
    check(Op::Sum, &[0x58, 0x38, 0x38].map(F8E4M3), F8E4M3(0x59));
    check(Op::Sum, &[0x48, 0x3c, 0x3c].map(F8E5M2), F8E5M2(0x49));
}

#[test]
fn sources_reduce_from_the_left() {
    check(Op::Sum, &[1e8, 1.0, -1e8, 1.0], 1f32);
    check(Op::Sum, &[-0f32, -0.0], -0.0);
    let digits = Op::custom(|total: &mut [u32], next: &[u32]| {
        total.iter_mut().zip(next).for_each(|(total, next)| *total = *total * 10 + next);
    });
    check(digits, &[1, 2, 3], 123u32);
}

#[test]
fn averages_are_true_quotients() {
    assert_ne!(5.0 * (1.0 / 3f32), 5.0 / 3.0);
    check(Op::Avg, &[1.0, 2.0, 2.0], 5f32 / 3.0);
    check(Op::Avg, &[1.0, 2.0, 2.0], 5f64 / 3.0);
    check(Op::Avg, &[1f64, 2.0], 1.5);
    check(Op::Avg, &[3, 0].map(f32::from_bits), f32::from_bits(2));
    check(Op::Avg, &[7f32], 7.0);
}

#[test]
fn integers_wrap_but_their_averages_do_not() {
    macro_rules! each {
        ($($int:ty),*) => {$(
            let (min, max) = (<$int>::MIN, <$int>::MAX);
            check(Op::Sum, &[max, 1], min);
            check(Op::Prod, &[max, max, 3], 3);
            check(Op::Min, &[1, min, max], min);
            check(Op::Max, &[1, max, min], max);
            check(Op::Avg, &[max, max, max - 1], max - 1);
            check(Op::Avg, &[min, min, min], min);
            check(Op::PreMulSum(-1.0), &[2, 3], <$int>::wrapping_neg(5));
            check(Op::PreMulSum(1e300), &[max], 0);
            check::<$int>(Op::BitAnd, &[12, 10], 8);
            check::<$int>(Op::BitOr, &[12, 10], 14);
            check::<$int>(Op::BitXor, &[12, 10], 6);
        )*};
    }
    each!(i8, u8, i16, u16, i32, u32, i64, u64);
    check(Op::Avg, &[-3i8, 0], -1);
    check(Op::Avg, &[-3i64, 0], -1);
}

#[test]
fn a_nan_wins_and_zeros_are_ordered() {
    macro_rules! each {
        ($($bits:ty as $float:ty: one $one:literal, nan $nan:literal;)*) => {$(
            let float = bytemuck::cast::<$bits, $float>;
            let (zero, minus_zero, odd_nan) = (float(0), float(!(!0 >> 1)), float(!0));
            for op in operators(<$float>::TYPE) {
                check(op.clone(), &[odd_nan], float($nan));
                check(op.clone(), &[odd_nan, float($one)], float($nan));
                check(op, &[float($one), odd_nan, zero], float($nan));
            }
            for zeros in [[zero, minus_zero], [minus_zero, zero]] {
                check(Op::Min, &zeros, minus_zero);
                check(Op::Max, &zeros, zero);
            }
            let minus_one = float($one | !(!0 >> 1));
            check(Op::Min, &[zero, minus_one, float($one)], minus_one);
            check(Op::Max, &[zero, float($one), minus_one], float($one));
        )*};
    }
    each! {
        u64 as f64: one 0x3ff0_0000_0000_0000, nan 0x7ff8_0000_0000_0000;
        u32 as f32: one 0x3f80_0000, nan 0x7fc0_0000;
        u16 as f16: one 0x3c00, nan 0x7e00;
        u16 as bf16: one 0x3f80, nan 0x7fc0;
        u8 as F8E5M2: one 0x3c, nan 0x7e;
        u8 as F8E4M3: one 0x38, nan 0x7f;
    }
    check(Op::Sum, &[f32::INFINITY, f32::NEG_INFINITY], f32::from_bits(0x7fc0_0000));
}

#[test]
fn premultiplying_rounds_each_product() {
    check(Op::PreMulSum(0.5), &[1.0, 2.0].map(bf16::from_f32), bf16::from_f32(1.5));
    // A fused multiply-add would leave the product's rounding error.
    check(Op::PreMulSum(0.1), &[0.3f32, -0.3], 0.0);
    check(Op::PreMulSum(0.1), &[3f32], 3.0 * 0.1);
    assert!(Reduction::new(DataType::F32, &Op::PreMulSum(1.0), 2).unwrap().scales_input());
    assert!(!Reduction::new(DataType::F32, &Op::Avg, 2).unwrap().scales_input());
}

#[test]
fn the_callers_float_mode_changes_nothing_and_is_kept() {
    // Flush to zero, and round toward zero; on x86 also read subnormals as zero, and trap on everything.
    let hostile = if cfg!(target_arch = "x86_64") { 0xe040 } else { 0x1c0_0000 };
    let random = &mut SmallRng::seed_from_u64(4);
    for dtype in DataType::built_in().filter(|dtype| dtype.is_float()) {
        let inputs: Vec<Vec<u8>> =
            (0..3).map(|_| (0..50).flat_map(|_| hard_values(random, dtype.size(), 41)).collect()).collect();
        let raw: Vec<_> = inputs.iter().map(|bytes| (Form::Raw, &bytes[..])).collect();
        for (isa, op) in
            available_sets().into_iter().flat_map(|isa| operators(dtype).into_iter().map(move |op| (isa, op)))
        {
            let run = || {
                let reduction = Reduction::with_isa(isa, dtype, &op, 3).unwrap();
                combine(&reduction, &raw, Form::Final, Placement::default())
            };
            let expected = run();
            register::write(hostile);
            let (got, mode_afterwards) = (run(), register::read());
            register::write(register::STANDARD);
            assert!(got == expected, "{isa:?}: {op} of {dtype}");
            assert_eq!(mode_afterwards, hostile);
        }
    }
}

#[test]
fn custom_operators_get_aligned_whole_elements() {
    for size in [1, 3, 24, 1000, 1024] {
        let op = Op::custom_bytes(move |total, next| {
            assert!(total.as_ptr().addr() % 64 == 0 && next.as_ptr().addr() % 64 == 0);
            assert!(total.len() % size == 0 && total.len() == next.len());
            total.iter_mut().zip(next).for_each(|(total, next)| *total ^= next);
        });
        let reduction = Reduction::new(DataType::Opaque(size as u16), &op, 2).unwrap();
        let random = &mut SmallRng::seed_from_u64(5);
        let [left, right] = [0, 1].map(|_| hard_values(random, size, 9000 / size));
        let placement = Placement { misalignment: 7, more_destinations: 1, in_place: Some(1), stream: true };
        let got = combine(&reduction, &[(Form::Partial, &left), (Form::Raw, &right)], Form::Final, placement);
        assert!(got.into_iter().eq(left.iter().zip(&right).map(|(left, right)| left ^ right)));
    }
}

#[test]
fn a_panic_in_a_custom_operator_is_an_error() {
    let reduction = Reduction::new(DataType::U8, &Op::custom_bytes(|_, _| panic!("no luck")), 2).unwrap();
    let (input, mut output) = (1, 0);
    let sources = [Source { data: &input, form: Form::Raw }; 2];
    // SAFETY: each operand is one byte.
    let error = unsafe { reduction.combine(&sources, &[&mut output], Form::Final, 1, false) }.unwrap_err();
    assert_eq!(error.to_string(), "op: the custom operator panicked: no luck");
}

#[test]
fn an_operator_that_does_not_fit_is_refused_by_name() {
    let for_bytes = || Op::custom_bytes(|_, _| {});
    for (dtype, op, cause) in [
        (DataType::BF16, Op::BitXor, "for integers"),
        (DataType::Opaque(8), Op::Sum, "needs a custom operator"),
        (DataType::I32, Op::custom::<f32>(|_, _| {}), "for f32, not i32"),
        (DataType::Opaque(0), for_bytes(), "1 to 1024 bytes"),
        (DataType::Opaque(1025), for_bytes(), "1 to 1024 bytes"),
        (DataType::I32, Op::PreMulSum(0.5), "whole factor"),
        (DataType::I32, Op::PreMulSum(f64::NAN), "whole factor"),
        (DataType::U8, Op::PreMulSum(f64::INFINITY), "whole factor"),
    ] {
        let error = Reduction::new(dtype, &op, 2).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidArgument);
        assert!(error.to_string().starts_with("op: ") && error.to_string().contains(cause), "{error}");
    }
}
