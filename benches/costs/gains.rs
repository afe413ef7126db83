//! Two ways of doing the same thing, side by side.

use crate::{KIB, MIB, race, say, show};
use ccl::raw::{Call, Collective};
use ccl::{Communicator, DataType, Op, Options, Result, UniqueId, bf16};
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
        say_ratio(comm, bytes, ("f32", wide_us), ("bf16", narrow_us));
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

pub fn start_and_wait(comm: &Communicator) -> Result<()> {
    for bytes in [8, 256, 64 * KIB] {
        let mut buffer = vec![1.5f32; bytes / 4];
        let [blocking_us, started_us] = race(comm, |way| match way {
            0 => comm.allreduce(&mut buffer, Op::Avg),
            _ => comm.start_allreduce(std::mem::take(&mut buffer), Op::Avg).wait().map(|back| buffer = back),
        })?;
        say_ratio(comm, bytes, ("blocking", blocking_us), ("start and wait", started_us));
    }
    Ok(())
}

pub fn changing_counts(comm: &Communicator) -> Result<()> {
    let (rank, size) = (comm.rank(), comm.size());
    for bytes in [256, 64 * KIB] {
        let part = bytes / 4 / size;
        let (input, mut output) = (vec![1.5f32; 2 * part * size], vec![0.0; 2 * part * size]);
        // Two ranks exchange as much each way, and no call has the counts of the one before.
        let counts_of = |call| (0..size).map(|peer| part + (call + rank + peer) % 7 - 3).collect();
        let all_counts: Vec<Vec<usize>> = (0..7).map(counts_of).collect();
        let mut next_counts = all_counts.iter().cycle();
        let [even_us, ragged_us] = race(comm, |way| match way {
            0 => comm.alltoall_into(&input[..part * size], &mut output[..part * size]),
            _ => {
                let counts = next_counts.next().expect("a cycle has no end");
                let total = counts.iter().sum();
                comm.alltoallv_into(&input[..total], &mut output[..total], counts, counts)
            }
        })?;
        say_ratio(comm, bytes, ("alltoall", even_us), ("alltoallv", ragged_us));
    }
    Ok(())
}

/// Each step writes the buffer, reduces it and reads the result, as a training step does.
pub fn window(comm: &Communicator) -> Result<()> {
    for bytes in [64 * KIB, 512 * KIB, 4 * MIB, 32 * MIB] {
        let count = bytes / 4;
        let (mut ordinary, window) = (vec![0f32; count], comm.window::<f32>(count)?);
        let buffers = [ordinary.as_mut_ptr(), window.part(comm.rank())?.cast().as_ptr()];
        let [ordinary_us, window_us] = race(comm, |way| {
            let buffer = buffers[way];
            let call = Call::new(Collective::Allreduce, buffer.cast(), buffer.cast(), count, DataType::F32);
            // SAFETY: either buffer has `count` elements, and no peer writes it.
            unsafe {
                std::slice::from_raw_parts_mut(buffer, count).fill(1.5);
                comm.run(&call)?;
                let expected = (1.5 * comm.size() as f32).to_bits();
                let sums = std::slice::from_raw_parts(buffer, count);
                assert_eq!(sums.iter().fold(0, |wrong, sum| wrong | sum.to_bits() ^ expected), 0);
            }
            Ok(())
        })?;
        say_ratio(comm, bytes, ("ordinary memory", ordinary_us), ("window", window_us));
    }
    Ok(())
}

fn say_ratio(comm: &Communicator, bytes: usize, first: (&str, f64), second: (&str, f64)) {
    let [first_text, second_text] = [first, second].map(|(name, us)| format!("{name} {us:>9.2} µs"));
    say(comm, format_args!("{}  {first_text}  {second_text}  ratio {:.2}", show(bytes), second.1 / first.1));
}

pub fn fusion(comm: &Communicator) -> Result<()> {
    for bytes in [8, 256, KIB, 4 * KIB, 16 * KIB] {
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
