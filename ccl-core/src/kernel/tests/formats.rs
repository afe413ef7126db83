//! Conversions of the narrow floats, for every code and on both sides of every tie, against their definition.

use super::*;

struct Definition {
    dtype: DataType,
    fraction_bits: u32,
    bias: i32,
    largest: u32,
    infinity: Option<u32>,
    nan: u32,
}

#[rustfmt::skip]
const DEFINITIONS: [Definition; 4] = [
    Definition { dtype: DataType::F16, fraction_bits: 10, bias: 15, largest: 0x7bff, infinity: Some(0x7c00), nan: 0x7e00 },
    Definition { dtype: DataType::BF16, fraction_bits: 7, bias: 127, largest: 0x7f7f, infinity: Some(0x7f80), nan: 0x7fc0 },
    Definition { dtype: DataType::F8E5M2, fraction_bits: 2, bias: 15, largest: 0x7b, infinity: Some(0x7c), nan: 0x7e },
    Definition { dtype: DataType::F8E4M3, fraction_bits: 3, bias: 7, largest: 0x7e, infinity: None, nan: 0x7f },
];

impl Definition {
    fn sign(&self) -> u32 {
        1 << (8 * self.dtype.size() - 1)
    }

    /// The value of a positive code, were there no infinities and NaNs.
    fn value(&self, code: u32) -> f64 {
        let (exponent, unit) = (code >> self.fraction_bits, 1 << self.fraction_bits);
        let significand = code % unit + if exponent == 0 { 0 } else { unit };
        f64::from(significand) / f64::from(unit) * 2f64.powi(exponent.max(1) as i32 - self.bias)
    }

    fn convert(&self, isa: Isa, input: (Form, &[u8]), result: Form) -> Vec<u8> {
        let reduction = Reduction::with_isa(isa, self.dtype, &Op::Sum, 1).unwrap();
        combine(&reduction, &[input], result, Placement::default())
    }
}

#[test]
fn every_code_widens_exactly() {
    for format in DEFINITIONS {
        let size = format.dtype.size();
        let codes: Vec<u8> =
            (0..2 * format.sign()).flat_map(|code| code.to_le_bytes().into_iter().take(size)).collect();
        for isa in available_sets() {
            let wide = format.convert(isa, (Form::Raw, &codes), Form::Partial);
            for (bytes, code) in wide.chunks(4).zip(0..) {
                let (got, magnitude) = (bytemuck::pod_read_unaligned::<f32>(bytes), code % format.sign());
                let size = if Some(magnitude) == format.infinity {
                    f32::INFINITY
                } else {
                    format.value(magnitude) as f32
                };
                let is_nan = magnitude > format.infinity.unwrap_or(format.largest);
                let expected = if code == magnitude { size } else { -size };
                let is_right = if is_nan { got.is_nan() } else { got.to_bits() == expected.to_bits() };
                assert!(is_right, "{isa:?}: {} {code:#x} became {got}", format.dtype);
            }
        }
    }
}

#[test]
fn rounding_is_to_nearest_even_and_overflow_does_not_saturate() {
    for format in DEFINITIONS {
        let mut cases = vec![(f32::from_bits(1), 0), (f32::MAX, u32::MAX), (f32::INFINITY, u32::MAX)];
        for code in 0..=format.largest {
            let tie = format.value(code).midpoint(format.value(code + 1)) as f32;
            cases.extend([(format.value(code) as f32, code), (tie, code + code % 2)]);
            cases.extend([(tie.next_down(), code), (tie.next_up(), code + 1)]);
        }
        let nans = [0x7f80_0001, 0xffc0_0000, 0x7fff_ffff, 0xffff_ffff]
            .map(|bits| (f32::from_bits(bits), format.nan));
        let signed = cases.into_iter().flat_map(|(value, code)| {
            let code = if code <= format.largest { Some(code) } else { format.infinity };
            [(value, 0), (-value, format.sign())]
                .map(|(value, sign)| (value, code.map_or(format.nan, |code| code | sign)))
        });
        let (values, codes): (Vec<f32>, Vec<u32>) = nans.into_iter().chain(signed).chain(nans).unzip();
        for isa in available_sets() {
            let narrow = format.convert(isa, (Form::Partial, bytemuck::cast_slice(&values)), Form::Final);
            for ((got, code), value) in narrow.chunks(format.dtype.size()).zip(&codes).zip(&values) {
                assert_eq!(got, &code.to_le_bytes()[..got.len()], "{isa:?}: {value:e} as {}", format.dtype);
            }
        }
    }
}
