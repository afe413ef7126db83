//! A few elements' accumulators in registers: the unit on which the fused kernels work.

use super::{
    memory::{load, store},
    number::{Accumulator, Format},
    simd::{Lanes, Vector, methods},
};
use half::{bf16, f16};

/// Accumulators for consecutive elements of `F`. The safety rules are those of [`Vector`].
pub(super) trait Group<F: Format>: Copy {
    const ELEMENTS: usize;
    unsafe fn load_raw(from: *const u8) -> Self;
    unsafe fn load_partial(from: *const u8) -> Self;
    unsafe fn add(self, other: Self) -> Self;
    unsafe fn multiply(self, factor: F::Wide) -> Self;
    unsafe fn divide(self, divisor: F::Wide) -> Self;
    /// Whether [`fix_nan`](Self::fix_nan) has to come before [`into_final`](Self::into_final).
    unsafe fn has_nan(self) -> bool;
    unsafe fn fix_nan(self) -> Self;

    type Final: Output;
    type Partial: Output;
    unsafe fn into_final(self) -> Self::Final;
    unsafe fn into_partial(self) -> Self::Partial;
}

/// A result that is ready to be stored.
pub(super) trait Output: Copy {
    unsafe fn store(self, to: *mut u8);
    /// Stores past the caches where that is possible, at an address aligned to a vector's size.
    unsafe fn stream(self, to: *mut u8);
}

/// Up to 16 bytes' worth, for the ends of a buffer. The compiler keeps them in a short vector if it can.
#[derive(Clone, Copy)]
pub(super) struct Scalars<T, const N: usize>([T; N]);

impl<T: Copy, const N: usize> Output for Scalars<T, N> {
    methods! {
        fn store(self, to: *mut u8) { store(to, 0, self) }
        fn stream(self, to: *mut u8) { self.store(to) }
    }
}

impl<T: Copy, const N: usize> Scalars<T, N> {
    #[inline(always)]
    fn map<U: Copy>(self, f: impl Fn(T, usize) -> U) -> Scalars<U, N> {
        let mut mapped = [f(self.0[0], 0); N];
        let mut index = 1;
        while index < N {
            mapped[index] = f(self.0[index], index);
            index += 1;
        }
        Scalars(mapped)
    }
}

impl<F: Format, const N: usize> Group<F> for Scalars<F::Wide, N> {
    const ELEMENTS: usize = N;
    type Final = Scalars<F, N>;
    type Partial = Self;

    methods! {
        fn load_raw(from: *const u8) -> Self { load::<Scalars<F, N>>(from, 0).map(|x, _| x.widen()) }
        fn load_partial(from: *const u8) -> Self { load(from, 0) }
        fn add(self, other: Self) -> Self { self.map(|x, index| x.plus(other.0[index])) }
        fn multiply(self, factor: F::Wide) -> Self { self.map(|x, _| x.times(factor)) }
        fn divide(self, divisor: F::Wide) -> Self { self.map(|x, _| x.over(divisor)) }
        fn has_nan(self) -> bool { false }
        fn fix_nan(self) -> Self { self }
        fn into_final(self) -> Self::Final { self.map(|x, _| F::narrow(x)) }
        fn into_partial(self) -> Self { self }
    }
}

/// Two groups, one after the other. Nesting this unrolls a loop at any level of optimisation.
#[derive(Clone, Copy)]
pub(super) struct Twice<G>(pub G, pub G);

impl<O: Output> Output for Twice<O> {
    methods! {
        fn store(self, to: *mut u8) {
            self.0.store(to);
            self.1.store(to.wrapping_add(size_of::<O>()));
        }
        fn stream(self, to: *mut u8) {
            self.0.stream(to);
            self.1.stream(to.wrapping_add(size_of::<O>()));
        }
    }
}

impl<F: Format, G: Group<F>> Group<F> for Twice<G> {
    const ELEMENTS: usize = 2 * G::ELEMENTS;
    type Final = Twice<G::Final>;
    type Partial = Twice<G::Partial>;

    methods! {
        fn load_raw(from: *const u8) -> Self {
            Self(G::load_raw(from), G::load_raw(from.wrapping_add(size_of::<G::Final>())))
        }
        fn load_partial(from: *const u8) -> Self {
            Self(G::load_partial(from), G::load_partial(from.wrapping_add(size_of::<G::Partial>())))
        }
        fn add(self, other: Self) -> Self { Self(self.0.add(other.0), self.1.add(other.1)) }
        fn multiply(self, factor: F::Wide) -> Self { Self(self.0.multiply(factor), self.1.multiply(factor)) }
        fn divide(self, divisor: F::Wide) -> Self { Self(self.0.divide(divisor), self.1.divide(divisor)) }
        // A NaN survives the sum. Opposite infinities raise a false alarm, which only costs time.
        fn has_nan(self) -> bool { self.0.add(self.1).has_nan() }
        fn fix_nan(self) -> Self { Self(self.0.fix_nan(), self.1.fix_nan()) }
        fn into_final(self) -> Self::Final { Twice(self.0.into_final(), self.1.into_final()) }
        fn into_partial(self) -> Self::Partial { Twice(self.0.into_partial(), self.1.into_partial()) }
    }
}

/// Two vectors of accumulators, which one vector of a 16-bit float fills.
#[derive(Clone, Copy)]
pub(super) struct Vectors<V>([V; 2]);

impl<V: Vector> Output for V {
    methods! {
        fn store(self, to: *mut u8) { store(to, 0, self) }
        fn stream(self, to: *mut u8) { Vector::stream(self, to) }
    }
}

macro_rules! vector_groups {
    ($($float:ty as $wide:ty {
        load_raw: |$from:ident| $load_raw:expr,
        into_final: |$lanes:ident| -> $final:ty $into_final:block,
        $(parted_by: $unzip:ident, ordered_by: $zip:ident,)?
    })*) => {$(
        impl<V: Vector> Group<$float> for Vectors<V> {
            const ELEMENTS: usize = size_of::<Self>() / size_of::<$wide>();
            type Final = $final;
            type Partial = Twice<V>;

            methods! {
                fn load_raw($from: *const u8) -> Self { Self($load_raw) }
                fn load_partial(from: *const u8) -> Self {
                    Self($(V::$unzip)?([load(from, 0), load(from, size_of::<V>())]))
                }
                fn add(self, other: Self) -> Self { vector_groups!(@both $wide, add, self, other.0) }
                fn multiply(self, factor: $wide) -> Self {
                    vector_groups!(@both $wide, multiply, self, [V::splat(factor); 2])
                }
                fn divide(self, divisor: $wide) -> Self {
                    vector_groups!(@both $wide, divide, self, [V::splat(divisor); 2])
                }
                fn has_nan(self) -> bool { Lanes::<$wide>::has_nan(self.0[0], self.0[1]) }
                fn fix_nan(self) -> Self {
                    vector_groups!(@both $wide, replace_nan, self, [V::splat(<$wide>::narrow(<$wide>::NAN)); 2])
                }
                fn into_final(self) -> $final {
                    let $lanes = self.0;
                    $into_final
                }
                fn into_partial(self) -> Twice<V> {
                    let [low, high] = $(V::$zip)?(self.0);
                    Twice(low, high)
                }
            }
        }
    )*};
    (@both $wide:ty, $method:ident, $group:ident, $others:expr) => {{
        let [first, second] = $others;
        Self([Lanes::<$wide>::$method($group.0[0], first), Lanes::<$wide>::$method($group.0[1], second)])
    }};
}

vector_groups! {
    f32 as f32 {
        load_raw: |from| [load(from, 0), load(from, size_of::<V>())],
        into_final: |lanes| -> Twice<V> { Twice(lanes[0], lanes[1]) },
    }
    f64 as f64 {
        load_raw: |from| [load(from, 0), load(from, size_of::<V>())],
        into_final: |lanes| -> Twice<V> { Twice(lanes[0], lanes[1]) },
    }
    f16 as f32 {
        load_raw: |from| V::widen_f16(from),
        into_final: |lanes| -> V { V::narrow_f16(lanes) },
    }
    bf16 as f32 {
        load_raw: |from| load::<V>(from, 0).widen_bf16(),
        into_final: |lanes| -> V { V::narrow_bf16(lanes) },
        parted_by: unzip, ordered_by: zip,
    }
}
