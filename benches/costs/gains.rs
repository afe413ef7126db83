//! Two ways of doing the same thing, side by side.

use crate::{KIB, MIB, race, say, show};
use ccl::{Communicator, Op, Options, Result, UniqueId, bf16};
use std::{
    hint::black_box,
    time::{Duration, Instant},
};

pub fn bf16(comm: &Communicator) -> Result<()> {
    for bytes in [8, KIB, 64 * KIB, 512 * KIB, 4 * MIB, 32 * MIB] {
        let (wide, narrow) = (vec![1.5f32; bytes / 4], vec![bf16::from_f32(1.5); bytes / 2]);
        let (mut wide_sum, mut narrow_sum) = (wide.clone(), narrow.clone());
        let [wide_us, narrow_us] = race(comm, |way| match way {
            0 => comm.allreduce_into(&wide, &mut wide_sum, Op::Sum),
            _ => comm.allreduce_into(&narrow, &mut narrow_sum, Op::Sum),
        })?;
        assert_eq!([wide_sum[0], narrow_sum[0].to_f32()], [1.5 * comm.size() as f32; 2]);
        let ratio = narrow_us / wide_us;
        say(
            comm,
            format_args!(
                "{}  f32 {wide_us:>9.2} µs  bf16 {narrow_us:>9.2} µs  ratio {ratio:.2}",
                show(bytes)
            ),
        );
    }
    Ok(())
}

pub fn overlap(comm: &Communicator) -> Result<()> {
    let mut gradients = vec![1.5f32; 8 * MIB];
    let [alone_us] = race(comm, |_| comm.allreduce(&mut gradients, Op::Avg))?;
    // Computing is a fixed amount of work, not of time, so that it takes longer on a core that it has to share.
    let compute =
        |steps: u64| _ = (0..steps).fold(1u64, |state, step| black_box(state.wrapping_mul(31) ^ step));
    let start = Instant::now();
    compute(1 << 22);
    let steps = (alone_us / (start.elapsed().as_secs_f64() * 1e6) * f64::from(1 << 22)) as u64;
    let works: [(&str, &dyn Fn()); 2] = [
        ("waiting, as for a device", &|| std::thread::sleep(Duration::from_micros(alone_us as u64))),
        ("computing", &|| compute(steps)),
    ];
    for (name, work) in works {
        let [serial_us, overlapped_us] = race(comm, |way| match way {
            0 => comm.allreduce(&mut gradients, Op::Avg).map(|()| work()),
            _ => comm.scope(|scope| scope.allreduce(&mut gradients, Op::Avg).map(|()| work())),
        })?;
        let gain = serial_us / overlapped_us;
        say(
            comm,
            format_args!(
                "{name:<24}  in turn {serial_us:>6.0} µs  overlapped {overlapped_us:>6.0} µs  gain {gain:.2}"
            ),
        );
    }
    Ok(())
}

pub fn fusion(comm: &Communicator) -> Result<()> {
    for bytes in [8, 256, 4 * KIB] {
        let mut tensors = vec![vec![1.5f32; bytes / 4]; 100];
        let [single_us, fused_us] = race(comm, |way| match way {
            0 => tensors.iter_mut().try_for_each(|tensor| comm.allreduce(tensor, Op::Avg)),
            _ => {
                comm.group(|group| tensors.iter_mut().try_for_each(|tensor| group.allreduce(tensor, Op::Avg)))
            }
        })?;
        let gain = single_us / fused_us;
        say(
            comm,
            format_args!(
                "{}  one by one {single_us:>7.1} µs  group {fused_us:>7.1} µs  gain {gain:.2}",
                show(bytes)
            ),
        );
    }
    Ok(())
}

pub fn workers(comm: &Communicator) -> Result<()> {
    let with_workers = |count: &str| {
        let mut id = if comm.rank() == 0 { UniqueId::new()?.to_bytes() } else { [0; UniqueId::BYTES] };
        comm.broadcast(&mut id, 0)?;
        Options::new().set("CCL_WORKER_COUNT", count).join_unique_id(
            &UniqueId::from_bytes(&id)?,
            comm.rank(),
            comm.size(),
        )
    };
    let comms = [with_workers("1")?, with_workers("auto")?];
    let (input, mut output) = (vec![1.5f32; 16 * MIB], vec![0.0; 16 * MIB]);
    let [alone_us, shared_us] = race(comm, |way| comms[way].allreduce_into(&input, &mut output, Op::Avg))?;
    let (cores, gain) = (std::thread::available_parallelism().map_or(1, usize::from), alone_us / shared_us);
    say(
        comm,
        format_args!(
            "cores a rank {cores}  caller alone {alone_us:>6.0} µs  default {shared_us:>6.0} µs  gain {gain:.2}"
        ),
    );
    Ok(())
}
