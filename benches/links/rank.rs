//! What a rank does. It prints one figure.

use ccl::{Communicator, Op};
use rustix::time::{ClockId, clock_gettime};
use std::time::{Duration, Instant};

pub const TASK_VARIABLE: &str = "LINKS_TASK";

/// The first calls make the connections, and let TCP find the link's rate.
const WARM_UP_CALLS: usize = 2;

pub fn run(task: &str) {
    let comm = ccl::init().unwrap();
    let figure = match task.split(' ').collect::<Vec<_>>()[..] {
        ["allreduce", bytes, calls] => allreduce(&comm, bytes.parse().unwrap(), calls.parse().unwrap()),
        ["wait", seconds, of_late] => wait(&comm, seconds.parse().unwrap(), of_late.parse().unwrap()),
        _ => panic!("there is no task {task}"),
    };
    println!("{figure}");
}

/// The median seconds of a call, on its slowest rank. Each call has a new input, and is checked.
fn allreduce(comm: &Communicator, bytes: usize, calls: usize) -> f64 {
    let (rank, size) = (comm.rank(), comm.size());
    // Neighbouring sums differ by more than this.
    let tolerance = if std::env::var_os("CCL_WIRE").is_some() { 0.04 } else { 0.0 };
    let mut values = vec![0f32; bytes / size_of::<f32>()];
    let mut seconds = Vec::new();
    for call in 0..WARM_UP_CALLS + calls {
        values.fill((rank + call % 7) as f32);
        comm.barrier().unwrap();
        let began = Instant::now();
        comm.allreduce(&mut values, Op::Sum).unwrap();
        seconds.push(began.elapsed().as_secs_f64());
        // Checking would take the core of a rank that is still in the call.
        comm.barrier().unwrap();
        let sum = (size * (size - 1) / 2 + size * (call % 7)) as f32;
        assert!(values.iter().all(|value| (value - sum).abs() <= tolerance * sum), "a sum is wrong");
    }
    let seconds = &mut seconds[WARM_UP_CALLS..];
    comm.allreduce(seconds, Op::Max).unwrap();
    seconds.sort_by(f64::total_cmp);
    seconds[calls / 2]
}

/// The share of a core that this process uses in a call to which one rank comes late. Either that rank or the
/// others report it, and the rest 0.
fn wait(comm: &Communicator, lateness: f64, of_late_rank: bool) -> f64 {
    let used = || Duration::try_from(clock_gettime(ClockId::ProcessCPUTime)).unwrap();
    let sum = || comm.allreduce(&mut [0f32; 256], Op::Sum).unwrap();
    sum();
    let (before, began) = (used(), Instant::now());
    let is_late = comm.rank() == comm.size() / 2 + 1;
    if is_late {
        std::thread::sleep(Duration::from_secs_f64(lateness));
    }
    sum();
    if is_late == of_late_rank { (used() - before).div_duration_f64(began.elapsed()) } else { 0.0 }
}
