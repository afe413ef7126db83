//! `ccl sim` and `ccl tune` on this host.

use crate::{ccl, json_lines};
use test_support::run;

#[test]
fn sim_gives_what_can_be_worked_out_by_hand() {
    let free = "--overhead 0 --memory-bandwidth 1000TB/s --json";
    let time = |arguments: &str, algorithm: &str| {
        let lines = json_lines(run(&mut ccl(&format!("sim {arguments} {free}"))));
        assert!(
            lines
                .iter()
                .all(|line| line["time_us"].as_f64().unwrap() * 1.0001 >= line["bound_us"].as_f64().unwrap())
        );
        assert_eq!(lines.iter().filter(|line| line["chosen"] == true).count(), 1);
        lines.iter().find(|line| line["algorithm"] == algorithm).unwrap()["time_us"].as_f64().unwrap().round()
    };
    let small = "--hosts 16 --latency 1ms -e 8";
    assert_eq!(
        ["one_shot", "recursive_doubling", "ring"].map(|name| time(small, name)),
        [1000.0, 4000.0, 30_000.0]
    );
    // Each of 4 hosts sends 3/4 of the buffer twice.
    assert_eq!(time("--hosts 4 --latency 0 --bandwidth 1GB/s -b 1024000 -e 1024000", "ring"), 1536.0);
}

#[test]
fn sim_runs_1024_ranks() {
    let lines =
        json_lines(run(&mut ccl("sim --hosts 128 --ranks 1024 --collective broadcast -b 1M -e 1M --json")));
    let chosen = lines.iter().find(|line| line["chosen"] == true).unwrap();
    assert!(chosen["between"].is_string() && chosen["remote_peers"].as_u64().unwrap() < 10, "{chosen}");
}

#[test]
fn sim_refuses_what_makes_no_sense() {
    for (arguments, complaint) in [
        ("--ranks 0", "from 1 to 2048"),
        ("--ranks 100000", "from 1 to 2048"),
        ("--placement 2000,2000", "more than 2048"),
        ("--hosts 4 --ranks 2", "too few for 4 hosts"),
        ("--bandwidth 0", "100Gbit/s"),
        ("--latency soon", "5us"),
        ("--collective send", "no algorithms"),
        ("-b 2M -e 1M", "above the last"),
        ("-e 100T", "1 TiB"),
    ] {
        run(&mut ccl(&format!("sim {arguments}"))).failure(&[complaint]);
    }
}

#[test]
fn tune_writes_a_file_that_a_job_follows() {
    let folder = tempfile::tempdir().unwrap();
    let in_folder = |arguments: &str| {
        let mut command = ccl(arguments);
        command.current_dir(&folder);
        command
    };
    run(&mut in_folder("tune -n 3 -b 64 -e 4K -f 64 --duration 0.001")).success();
    let text = std::fs::read_to_string(folder.path().join("ccl-tuning.txt")).unwrap();
    let rules: Vec<Vec<_>> = text.lines().map(|line| line.split_whitespace().collect()).collect();
    assert!(
        text.starts_with("ccl-tuning 1\n") && rules.iter().any(|rule| rule[..2] == ["barrier", "1"]),
        "{text}"
    );
    let rule =
        rules.iter().find(|rule| rule.starts_with(&["allreduce", "1", "3", "513-32768"])).expect(&text);

    let mut bench = in_folder("bench -n 3 -b 4K -e 4K --iters 2 --json");
    assert_eq!(json_lines(run(bench.env("CCL_TUNING_FILE", "ccl-tuning.txt")))[0]["algorithm"], rule[4]);
    run(in_folder("bench").env("CCL_TUNING_FILE", "absent"))
        .failure(&["CCL_TUNING_FILE=absent", "cannot be read"]);
    run(&mut in_folder("tune -e 8 -o absent/file")).failure(&["cannot write absent/file"]);
}

#[test]
fn tune_gives_each_type_its_rules_and_a_call_follows_those_of_its_type() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("ccl-tuning.txt");
    let mut tune = ccl("tune -np 3 -d bf16,i64 --collective allreduce,gather -b 3K -e 3K --duration 1ms");
    let printed = run(tune.current_dir(&folder)).success().stdout;
    assert!(printed.contains("# Wrote 3 rules for 3 ranks on 1 host to ccl-tuning.txt; "), "{printed}");
    let text = std::fs::read_to_string(&file).unwrap();
    let subjects =
        text.lines().filter(|line| !line.starts_with('#')).map(|line| line.split(' ').next().unwrap());
    assert!(subjects.eq(["ccl-tuning", "allreduce:bf16", "allreduce:i64", "gather"]), "{text}");
    assert!(text.starts_with("ccl-tuning 2\n"), "{text}");

    // As when a file of version 1 is joined to it.
    let more = "allreduce:BFloat16 1 3 0-max star\nccl-tuning 1\nallreduce 1 3 0-max two_shot\n";
    std::fs::write(&file, text + more).unwrap();
    let bench = |dtype| {
        run(ccl(&format!("bench -n 3 -d {dtype} -b 3K -e 3K --iters 1 --json")).env("CCL_TUNING_FILE", &file))
    };
    assert_eq!(
        ["bf16", "f16"].map(|dtype| json_lines(bench(dtype))[0]["algorithm"].clone()),
        ["star", "two_shot"]
    );

    std::fs::write(&file, "ccl-tuning 2\ngather:f32 1 3 0-max ring").unwrap();
    bench("f32").failure(&["line 2", "have no type"]);
}

#[test]
fn forcing_another_order_under_reproducible_warns() {
    let warnings =
        |name, value| run(ccl("info").env("CCL_REPRODUCIBLE", "1").env(name, value)).success().stderr;
    assert!(warnings("CCL_ALLREDUCE_SCALEOUT", "ring").contains("ring is forced for allreduce"));
    assert_eq!(warnings("CCL_ALLREDUCE_SCALEOUT", "rabenseifner"), "");
}
