//! What start-up and a shrink cost the busiest host of a large job. Hosts are network namespaces.

use ccl::{Communicator, Op, Options};
use std::{panic::AssertUnwindSafe, path::Path, process::Command, sync::Barrier, thread, time::Duration};
use test_support::{
    DEADLINE, Hosts, Process, in_loopback_namespace, in_loopback_namespace_aloud, run, start_ranks, succeed,
};

/// How many hosts a job has, how many processes each host, and how many ranks each process.
#[derive(Clone, Copy, Debug)]
struct Shape {
    hosts: usize,
    processes: usize,
    threads: usize,
}

/// The most that any host has used in one phase. All of it is one process's if the host has only one.
#[derive(Clone, Copy, Debug)]
struct Cost {
    /// Sent and received over TCP, packet headers and loopback included.
    bytes: usize,
    /// Made and accepted.
    connections: usize,
}

struct Costs {
    start: Cost,
    shrink: Cost,
    /// The most that one process holds at the end of a phase.
    sockets: usize,
}

fn variable(name: &str) -> String {
    std::env::var(name).unwrap()
}

fn own_sockets() -> usize {
    let targets = std::fs::read_dir("/proc/self/fd").unwrap().flat_map(|it| it.unwrap().path().read_link());
    targets.filter(|target| target.to_string_lossy().starts_with("socket:")).count()
}

/// Gives the calling thread, and those that it starts, the boot id of a machine of its own.
fn pretend_own_machine(id_file: &Path) {
    // SAFETY: this thread gets mounts of its own; no memory is touched.
    assert_eq!(unsafe { libc::unshare(libc::CLONE_NEWNS) }, 0);
    let script = r#"mount --make-rprivate /; mount --bind "$0" /proc/sys/kernel/random/boot_id"#;
    run(Command::new("sh").args(["-ec", script]).arg(id_file)).success();
}

fn check_sum(comm: &Communicator) {
    let mut sum = [comm.rank() as u64];
    comm.allreduce(&mut sum, Op::Sum).unwrap();
    assert_eq!(sum[0] as usize, comm.size() * (comm.size() - 1) / 2);
}

/// In one of a job's processes, runs its ranks and exits. The test lets them go on after each phase.
fn as_process() {
    let Some(process) = test_support::rank() else { return };
    let number = |name| variable(name).parse::<usize>().unwrap();
    let (threads, lost) = (number("TEST_THREADS"), number("TEST_LOST_RANKS"));
    let size = number("WORLD_SIZE") * threads;
    let folder = variable("TEST_FOLDER");
    pretend_own_machine(Path::new(&variable("TEST_BOOT_ID")));
    let all_here = Barrier::new(threads);
    let end_phase = |name: &str| {
        if all_here.wait().is_leader() {
            println!("{name} with {} sockets", own_sockets());
            while !Path::new(&folder).join(name).exists() {
                thread::sleep(Duration::from_millis(50));
            }
        }
        all_here.wait();
    };
    let rank = |rank: usize| {
        // Thousands of threads on few cores are slow to answer.
        let options = Options::new().set("CCL_HEARTBEAT_TIMEOUT", "600").set("CCL_WORKER_COUNT", "1");
        let comm = options.join_address(&format!("{}:29500", Hosts::ipv4(0)), rank, size).unwrap();
        end_phase("joined");
        let shrunk = comm.shrink().unwrap();
        assert_eq!(shrunk.survivors.len(), size - lost);
        assert_eq!(shrunk.survivors[shrunk.communicator.rank()], rank);
        end_phase("shrunk");
        check_sum(&shrunk.communicator);
        end_phase("summed");
    };
    thread::scope(|scope| {
        for own in (process * threads..).take(threads) {
            scope.spawn(move || std::panic::catch_unwind(AssertUnwindSafe(|| rank(own))).or_else(exit));
        }
    });
    std::process::exit(0);
}

/// The other threads would wait for one that has panicked.
fn exit<E>(_: E) -> Result<(), ()> {
    std::process::exit(1)
}

/// Starts a job, kills the processes in `victims`, and has the others shrink it.
fn measure(hosts: &Hosts, shape: Shape, victims: &[usize]) -> Costs {
    let folder = tempfile::tempdir().unwrap();
    let boot_id = |host: usize| folder.path().join(format!("boot-{host}"));
    (0..shape.hosts).for_each(|host| std::fs::write(boot_id(host), format!("{host:036}\n")).unwrap());
    let mut before: Vec<_> = (0..shape.hosts).map(|host| hosts.tcp_use(host)).collect();
    let began = std::time::Instant::now();
    let mut end_phase = |name: &str, processes: &mut Vec<Process>| {
        processes.iter_mut().for_each(|process| process.wait_for_output(name));
        let now: Vec<_> = (0..shape.hosts).map(|host| hosts.tcp_use(host)).collect();
        let most = |part: usize| now.iter().zip(&before).map(|(now, then)| now[part] - then[part]).max();
        let cost = Cost { bytes: most(0).unwrap(), connections: most(1).unwrap() };
        before = now;
        println!("{shape:?} {name} after {:.1?}: {cost:?}", began.elapsed());
        cost
    };
    let go_on = |name: &str| std::fs::write(folder.path().join(name), "").unwrap();

    let mut processes = start_ranks(shape.hosts * shape.processes, |process, command| {
        let host = process / shape.processes;
        hosts.enter(host, command).env("TEST_FOLDER", folder.path()).env("TEST_BOOT_ID", boot_id(host));
        command.env("TEST_THREADS", shape.threads.to_string());
        command.env("TEST_LOST_RANKS", (victims.len() * shape.threads).to_string());
    });
    let start = end_phase("joined", &mut processes);
    victims.iter().rev().for_each(|&victim| processes.remove(victim).kill());
    go_on("joined");
    let shrink = end_phase("shrunk", &mut processes);
    go_on("shrunk");
    end_phase("summed", &mut processes);
    go_on("summed");
    let sockets = |output: &str| {
        output.split(" with ").skip(1).map(|rest| rest.split(' ').next().unwrap().parse().unwrap()).max()
    };
    let sockets = succeed(processes).iter().map(|end| sockets(&end.stdout).unwrap()).max().unwrap();
    println!("{shape:?} holds {sockets} sockets");
    Costs { start, shrink, sockets }
}

#[test]
#[ignore = "needs network-tools"]
fn the_busiest_process_of_4096_ranks_costs_in_proportion_to_ranks_and_hosts() {
    as_process();
    in_loopback_namespace_aloud(3 * DEADLINE, || {
        let hosts = Hosts::new(64);
        let [small, large] = [16, 64].map(|count| {
            // The second host is a relay for a quarter of the others.
            measure(&hosts, Shape { hosts: count, processes: 1, threads: count }, &[1])
        });
        // 16 times the ranks on 4 times the hosts, each with 4 times the ranks. The slack is for questions that are repeated while ranks wait.
        for (small, large) in [(small.start, large.start), (small.shrink, large.shrink)] {
            assert!(large.bytes <= 2 * 16 * small.bytes, "{small:?}, {large:?}");
            // A busy machine has ranks try again, so the strict bound is on the sockets that are held.
            assert!(large.connections <= 4096 / 2, "{small:?}, {large:?}");
        }
        assert!(large.sockets <= 3 * 64, "{}", large.sockets);
    });
}

/// Threads of one process share their links and their contact, which would hide a cost for each rank.
#[test]
#[ignore = "needs network-tools"]
fn no_process_has_a_link_to_every_other_though_the_root_and_a_relay_have_died() {
    as_process();
    in_loopback_namespace(|| {
        let shape = Shape { hosts: 16, processes: 8, threads: 1 };
        let Costs { start, sockets, .. } = measure(&Hosts::new(shape.hosts), shape, &[0, 8]);
        let ranks = shape.hosts * shape.processes;
        assert!(start.bytes <= 8000 * ranks && sockets <= ranks / 2, "{start:?}, {sockets} sockets");
    });
}
