//! The kernels' builds, and their arithmetic.

use crate::Place;
use ccl_core::{DataType, Op, Result, error, kernel::Form, kernel::Reduction, op_code};

/// Bytes that a work item takes at a time.
pub(crate) const ITEM: usize = 16;

/// The kernel's code for a plain copy, after those of the built-in operators.
const COPY: u8 = 9;

macro_rules! formats {
    ($($format:ident $name:literal)*) => {
        /// Each format is a module of its own, so a device without `f64` still runs the others.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum Format { $($format),* }

        impl Format {
            pub const ALL: &[Self] = &[$(Self::$format),*];

            /// The source wants `-DFORMAT_` with this in capitals, and correctly rounded division.
            pub fn name(self) -> &'static str {
                match self { $(Self::$format => $name),* }
            }

            /// Not aligned. Its driver has to be asked for correctly rounded division.
            pub fn spirv(self) -> &'static [u8] {
                match self { $(Self::$format => include_bytes!(concat!("../kernels/compiled/", $name, ".spv"))),* }
            }

            /// With a final NUL.
            pub fn ptx(self) -> &'static str {
                match self {
                    $(Self::$format => concat!(include_str!(concat!("../kernels/compiled/", $name, ".ptx")), "\0")),*
                }
            }
        }
    };
}

formats!(Bytes "bytes" Int8 "int8" Int16 "int16" Int32 "int32" Int64 "int64" E4m3 "e4m3" E5m2 "e5m2"
    F16 "f16" Bf16 "bf16" F32 "f32" F64 "f64");

/// A built-in operator on a type, or a plain copy of bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Arithmetic {
    pub dtype: DataType,
    /// The operator's code, or that of a copy.
    pub op: u8,
    pub ranks: u32,
    /// Whether an average of integers wraps its sum in the element's type before it divides.
    pub wraps: bool,
    partial_width: u8,
}

impl Arithmetic {
    pub const COPY: Self = Self { dtype: DataType::U8, op: COPY, ranks: 1, wraps: false, partial_width: 1 };

    /// Also gives this rank's factor, in the accumulator's type.
    pub fn new(dtype: DataType, op: &Op, ranks: usize) -> Result<(Self, u64)> {
        let factor = match (op, dtype) {
            (Op::Custom(_), _) => {
                return Err(error!(
                    InvalidArgument,
                    "op: a custom operator is host code and cannot run on a device"
                ));
            }
            (Op::PreMulSum(factor), DataType::F64) => factor.to_bits(),
            (Op::PreMulSum(factor), _) if dtype.is_float() => (*factor as f32).to_bits().into(),
            (Op::PreMulSum(factor), _) => (factor % 2f64.powi(64)) as i128 as u64,
            _ => 0,
        };
        let partial_width = Reduction::new(dtype, op, ranks)?.width(Form::Partial) as u8;
        Ok((Self { dtype, op: op_code(op), ranks: ranks as u32, wraps: false, partial_width }, factor))
    }

    pub fn format(self) -> Format {
        match self.dtype {
            _ if self.op == COPY => Format::Bytes,
            DataType::F8E4M3 => Format::E4m3,
            DataType::F8E5M2 => Format::E5m2,
            DataType::F16 => Format::F16,
            DataType::BF16 => Format::Bf16,
            DataType::F32 => Format::F32,
            DataType::F64 => Format::F64,
            integer => {
                [Format::Int8, Format::Int16, Format::Int32, Format::Int64][integer.size().ilog2() as usize]
            }
        }
    }

    /// Whether raw sources are multiplied by their factors.
    pub fn scales(self) -> bool {
        self.op == op_code(&Op::PreMulSum(0.0))
    }

    /// What `step_of` in kernels/reduce.cl takes apart.
    pub(crate) fn word(self) -> u64 {
        let is_signed = matches!(self.dtype, DataType::I8 | DataType::I16 | DataType::I32 | DataType::I64);
        u64::from(self.op)
            | u64::from(is_signed) << 4
            | u64::from(self.wraps) << 5
            | u64::from(self.partial_width) << 8
            | u64::from(self.ranks) << 32
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Source {
    /// Aligned to its width if it is partial.
    pub place: Place,
    pub form: Form,
}

impl Source {
    pub fn raw(place: Place) -> Self {
        Self { place, form: Form::Raw }
    }
}

/// Reduces `count` elements of the sources from the left, and writes them as `result` to each target.
/// A target may be exactly a source of the same width.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Combine {
    pub arithmetic: Arithmetic,
    /// For the raw sources of a pre-multiplied sum.
    pub factor: u64,
    pub count: usize,
    pub sources: Vec<Source>,
    pub targets: Vec<Place>,
    pub result: Form,
}

impl Combine {
    /// A plain copy, by the kernel.
    pub fn copy(from: Place, to: Place, bytes: usize) -> Self {
        Self {
            arithmetic: Arithmetic::COPY,
            factor: 0,
            count: bytes,
            sources: vec![Source::raw(from)],
            targets: vec![to],
            result: Form::Final,
        }
    }

    pub fn bytes(&self) -> usize {
        self.count * self.arithmetic.dtype.size()
    }
}
