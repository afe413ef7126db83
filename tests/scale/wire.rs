//! `CCL_WIRE`: what a narrow format saves, and what it promises.

use crate::hosts::{UNEVEN, bytes_sent, job};
use ccl::internal::core;
use ccl::raw::Collective::{self, *};
use ccl::{Communicator, Element, ErrorKind, Op, Options, Wire, bf16};
use ccl_core::selection::Method;
use rand::{Rng, SeedableRng, rngs::SmallRng};

/// Each rank is a host of its own.
fn apart() -> Options {
    Options::new().set("CCL_ATL_SHM", "0").set("CCL_ATL_TRANSPORT", "tcp").set("CCL_TIMEOUT", "100")
}

/// Magnitudes change slowly along the buffer, so that one scale for all would break the bound. All are exact in bf16.
fn input(rank: usize, count: usize) -> Vec<f32> {
    let mut random = SmallRng::seed_from_u64(rank as u64);
    let value = |at: usize| random.random_range(-255..=255) as f32 * 2f32.powi((at / 150 % 40) as i32 - 28);
    let mut values: Vec<_> = (0..count).map(value).collect();
    values[count / 3 + rank] = [f32::NAN, f32::INFINITY, f32::NEG_INFINITY][rank % 3];
    values
}

/// The exact sums, and what the bound in docs/arithmetic.md multiplies for each.
struct Expected {
    sums: Vec<f64>,
    magnitudes: Vec<f64>,
}

impl Expected {
    fn new(ranks: usize, count: usize, wire: Wire) -> Self {
        let (mut sums, mut magnitudes) = (vec![0.0; count], vec![0.0; count]);
        let reach = if wire == Wire::Int8 { 31 } else { 0 };
        for values in (0..ranks).map(|rank| input(rank, count)) {
            for at in 0..count {
                let near = values[at.saturating_sub(reach)..count.min(at + reach + 1)].iter();
                sums[at] += f64::from(values[at]);
                magnitudes[at] +=
                    f64::from(near.filter(|it| it.is_finite()).fold(0f32, |all, it| all.max(it.abs())));
            }
        }
        Self { sums, magnitudes }
    }

    /// Gives whether any element was rounded.
    fn check(&self, first: usize, results: impl Iterator<Item = f64>, relative: f64, case: &str) -> bool {
        let mut has_rounded = false;
        for (at, result) in (first..).zip(results) {
            let (sum, bound) = (self.sums[at], relative * self.magnitudes[at]);
            let is_right = (result - sum).abs() <= bound || result == sum || result.is_nan() && sum.is_nan();
            assert!(is_right, "{case}: element {at} is {result}, not {sum} within {bound}");
            has_rounded |= sum.is_finite() && result != sum;
        }
        has_rounded
    }
}

fn reduce_by<T: Element + Into<f64>>(
    comm: &Communicator,
    (collective, method): (Collective, Method),
    expected: &Expected,
    convert: fn(f32) -> T,
) {
    let (rank, size, count, wire) = (comm.rank(), comm.size(), expected.sums.len(), comm.wire());
    let case = format!("{collective} of {} by {method} and {wire}", std::any::type_name::<T>());
    let mut data: Vec<_> = input(rank, count).into_iter().map(convert).collect();
    let own = match collective {
        Allreduce => comm.allreduce(&mut data, Op::Sum).map(|()| 0..count),
        Reduce => comm.reduce(&mut data, Op::Sum, 1).map(|()| 0..if rank == 1 { count } else { 0 }),
        _ => comm.reduce_scatter(&mut data, Op::Sum).map(|_| rank * count / size..(rank + 1) * count / size),
    }
    .unwrap();
    let results = || data[own.clone()].iter().map(|&it| it.into());

    let roundings =
        if method.between.unwrap_or(method.algorithm).name == "two_shot" { 2 } else { size as i32 };
    let step = if wire == Wire::Int8 { 1.0 / 126.0 } else { 1.0 / 256.0 };
    let of_the_type = if size_of::<T>() == 2 { 1.0 / 256.0 } else { 0.0 };
    let relative = (1f64 + step).powi(roundings) * (1.0 + of_the_type) - 1.0;
    let has_rounded = expected.check(own.start, results(), relative, &case);
    if collective == Allreduce {
        let hash = results().fold(0, |hash, result: f64| ccl_core::signature::mix(hash, result.to_bits()));
        let mut extremes = [hash, !hash];
        comm.allreduce(&mut extremes, Op::Max).unwrap();
        assert_eq!(extremes, [hash, !hash], "{case}: the ranks have different bits");
        let stays_exact =
            ["one_shot", "recursive_doubling"].contains(&method.between.unwrap_or(method.algorithm).name);
        assert!(size_of::<T>() == 2 || has_rounded != stays_exact, "{case}");
    }
}

fn reduce_by_every_method(comm: &Communicator, part: usize) {
    for wire in [Wire::Bf16, Wire::Int8] {
        comm.set_wire(wire).unwrap();
        let expected = Expected::new(comm.size(), comm.size() * part, wire);
        for collective in [Allreduce, Reduce, ReduceScatter] {
            for method in Method::all(collective, &core(comm).topology) {
                core(comm).try_method(collective, method);
                reduce_by(comm, (collective, method), &expected, |value| value);
                reduce_by(comm, (collective, method), &expected, bf16::from_f32);
            }
        }
    }
}

#[test]
fn every_algorithm_keeps_the_bound_and_gives_all_ranks_the_same_bits() {
    for size in [2, 5] {
        let body = |comm: Communicator| {
            reduce_by_every_method(&comm, 1201);
            comm.close()
        };
        apart().local(size, body).unwrap();
    }
}

#[test]
#[ignore = "needs network-tools"]
fn so_does_every_method_of_two_levels() {
    job(&UNEVEN, &[], |comm| reduce_by_every_method(comm, 701));
}

#[test]
#[ignore = "needs network-tools"]
fn a_narrow_format_sends_fewer_bytes() {
    job(&[0, 1, 2, 1], &[("CCL_WIRE", " Int8")], |comm| {
        let count = 1_000_003;
        for (wire, width) in [(Wire::Int8, 33.0 / 32.0), (Wire::Bf16, 2.0), (Wire::Exact, 4.0)] {
            if wire != Wire::Int8 {
                comm.set_wire(wire).unwrap();
            }
            // Whole numbers as small as these pass unchanged.
            let mut data: Vec<_> = (0..count).map(|at| (at % 11 + comm.rank()) as f32).collect();
            let counter =
                || comm.barrier().map(|()| bytes_sent()).and_then(|sent| comm.barrier().map(|()| sent));
            let before = counter().unwrap();
            comm.allreduce(&mut data, Op::Sum).unwrap();
            let mut sent =
                [(counter().unwrap() - before) / core(comm).topology.neighbours(comm.rank()).len() as f64];
            assert!(data.iter().enumerate().all(|(at, &sum)| sum == (at % 11 * 4 + 6) as f32), "{wire}");
            comm.allreduce(&mut sent, Op::Sum).unwrap();
            // The rest is for headers, and packets that are sent again.
            let least = 4.0 * count as f64 * width;
            assert!((least..1.3 * least).contains(&sent[0]), "{wire} sends {sent:?}");
        }
    });
}

#[test]
fn only_large_sums_between_hosts_are_rounded() {
    const FINE: f32 = 1.0 + 1.0 / 4096.0;
    let is_exact = |comm: &Communicator, count, op, right| {
        let mut data = vec![FINE; count];
        comm.allreduce(&mut data, op).unwrap();
        data.iter().all(|&result| result == right)
    };
    let across_hosts = |comm: Communicator| {
        assert!(is_exact(&comm, 1024, Op::Sum, 2.0 * FINE) && is_exact(&comm, 5000, Op::Max, FINE));
        assert!(is_exact(&comm, 1025, Op::Sum, 2.0) && is_exact(&comm, 5000, Op::Avg, 1.0));
        assert!(is_exact(&comm.duplicate()?, 5000, Op::PreMulSum(comm.rank() as f64 + 1.0), 3.0));
        let (mut doubles, mut small) = (vec![f64::from(FINE); 5000], [[FINE; 1000]; 8]);
        comm.allreduce(&mut doubles, Op::Avg)?;
        comm.group(|group| small.iter_mut().try_for_each(|part| group.allreduce(part, Op::Avg)))?;
        assert!(doubles == [f64::from(FINE); 5000] && small == [[FINE; 1000]; 8]);
        comm.set_wire(Wire::Exact)?;
        assert!(is_exact(&comm, 1025, Op::Sum, 2.0 * FINE));
        comm.close()
    };
    apart().set("CCL_WIRE", "int8").local(2, across_hosts).unwrap();
    let on_one_host =
        Options::new().set("CCL_WIRE", "int8").local(2, |comm| Ok(is_exact(&comm, 5000, Op::Avg, FINE)));
    assert_eq!(on_one_host.unwrap(), [true; 2]);
}

#[test]
fn the_benchmark_checks_its_results_on_a_narrow_wire() {
    for arguments in ["--op sum", "--op avg", "--op avg --datatype bf16"] {
        let mut command = crate::ccl(&format!("bench -n 3 -b 64K -e 64K --iters 2 --json {arguments}"));
        command.env("CCL_WIRE", "int8").env("CCL_ATL_SHM", "0").env("CCL_ATL_TRANSPORT", "tcp");
        assert!(!crate::json_lines(test_support::Process::spawn(&mut command).finish()).is_empty());
    }
}

#[test]
fn ranks_that_disagree_get_an_error() {
    let set = |comm: Communicator| {
        Ok(comm.set_wire([Wire::Bf16, Wire::Bf16, Wire::Int8][comm.rank()]).unwrap_err())
    };
    for error in apart().local(3, set).unwrap() {
        assert_eq!(error.kind(), ErrorKind::Mismatch);
        assert!(error.to_string().contains("wire is bf16 on rank 0 but int8 on rank 2"), "{error}");
    }
    let id = ccl::UniqueId::new().unwrap();
    let join = |rank: usize| apart().set("CCL_WIRE", ["bf16", "exact"][rank]).join_unique_id(&id, rank, 2);
    let errors =
        std::thread::scope(|scope| [0, 1].map(|rank| scope.spawn(move || join(rank))).map(|it| it.join()));
    for error in errors.map(|joined| joined.unwrap().unwrap_err()) {
        assert!(error.to_string().contains("CCL_WIRE is bf16"), "{error}");
    }
}
