//! Reduction operators.

use crate::{DataType, Element, Error, error};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::{fmt, str::FromStr, sync::Arc};

/// How a reduction combines the ranks' elements.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Op {
    /// Integers wrap.
    Sum,
    /// Integers wrap.
    Prod,
    /// A NaN from any rank wins, and -0 is below +0.
    Min,
    /// A NaN from any rank wins, and +0 is above -0.
    Max,
    /// The sum, divided once by the rank count. Integers do not overflow, and round toward zero.
    Avg,
    /// The sum of each rank's elements times that rank's own factor, which is whole for integers.
    PreMulSum(f64),
    /// Integers only.
    BitAnd,
    /// Integers only.
    BitOr,
    /// Integers only.
    BitXor,
    /// The user's function; see [`Op::custom`].
    Custom(CustomOp),
}

const NAMES: [&str; 10] = ["sum", "prod", "min", "max", "avg", "premul_sum", "and", "or", "xor", "custom"];

type ReduceFn = dyn Fn(&mut [u8], &[u8]) + Send + Sync;

/// A user's reduction, made by [`Op::custom`] or [`Op::custom_bytes`].
#[derive(Clone)]
pub struct CustomOp {
    /// The only type that the function takes, if it takes only one.
    pub(crate) dtype: Option<DataType>,
    pub(crate) function: Arc<ReduceFn>,
}

/// The library may be the last to hold a user's function, and drop it in the middle of other calls. A panic of its
/// destructor must not unwind through those.
fn contain(function: impl Fn(&mut [u8], &[u8]) + Send + Sync + 'static) -> Arc<ReduceFn> {
    struct Contained<F>(Option<F>);

    impl<F> Drop for Contained<F> {
        fn drop(&mut self) {
            let function = self.0.take();
            // The panic's own payload could panic again.
            std::mem::forget(catch_unwind(AssertUnwindSafe(|| drop(function))));
        }
    }

    let contained = Contained(Some(function));
    Arc::new(move |total, next| contained.0.iter().for_each(|function| function(total, next)))
}

impl Op {
    /// An operator from `fold(total, next)`, which folds `next` into `total` element by element.
    ///
    /// It must be associative, and commutative too across hosts or where an algorithm is forced. It is
    /// called on pieces of the buffer, possibly from another thread. A panic in it fails the call.
    pub fn custom<T: Element>(fold: impl Fn(&mut [T], &[T]) + Send + Sync + 'static) -> Self {
        let fold = move |total: &mut [u8], next: &[u8]| {
            fold(bytemuck::cast_slice_mut(total), bytemuck::cast_slice(next));
        };
        Self::Custom(CustomOp { dtype: Some(T::TYPE), function: contain(fold) })
    }

    /// Like [`Op::custom`], for any type: the slices hold whole elements and start on a 64-byte boundary.
    pub fn custom_bytes(fold: impl Fn(&mut [u8], &[u8]) + Send + Sync + 'static) -> Self {
        Self::Custom(CustomOp { dtype: None, function: contain(fold) })
    }

    /// The number that stands for this operator in digests and records.
    #[inline]
    pub(crate) fn code(&self) -> u8 {
        match self {
            Self::Sum => 0,
            Self::Prod => 1,
            Self::Min => 2,
            Self::Max => 3,
            Self::Avg => 4,
            Self::PreMulSum(_) => 5,
            Self::BitAnd => 6,
            Self::BitOr => 7,
            Self::BitXor => 8,
            Self::Custom(_) => 9,
        }
    }

    pub(crate) fn name_of(code: u8) -> &'static str {
        NAMES.get(usize::from(code)).unwrap_or(&"unknown")
    }
}

/// The number of `op`, by which device kernels know it too. As a method, users would see it.
pub fn op_code(op: &Op) -> u8 {
    op.code()
}

impl fmt::Debug for CustomOp {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("CustomOp").field("dtype", &self.dtype).finish_non_exhaustive()
    }
}

impl fmt::Display for Op {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(Self::name_of(self.code()))
    }
}

impl FromStr for Op {
    type Err = Error;

    /// Reads the name of an operator that takes no parameter.
    fn from_str(text: &str) -> Result<Self, Error> {
        Ok(match text.trim().to_lowercase().as_str() {
            "sum" => Self::Sum,
            "prod" | "product" => Self::Prod,
            "min" => Self::Min,
            "max" => Self::Max,
            "avg" | "average" | "mean" => Self::Avg,
            "and" | "band" => Self::BitAnd,
            "or" | "bor" => Self::BitOr,
            "xor" | "bxor" => Self::BitXor,
            _ => {
                let known = "sum, prod, min, max, avg, and, or, xor";
                return Err(error!(InvalidArgument, "unknown operator {text:?}; known are {known}"));
            }
        })
    }
}
