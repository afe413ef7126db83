//! How settings are read, and how often a job warns of them.

use ccl_core::settings::parse;
use test_support::{rank, start_ranks, succeed};

#[test]
fn durations_are_read_as_people_type_them() {
    let seconds = |text| parse::duration(text).map(|time| time.map(|time| time.as_secs_f64()));
    for text in
        ["5400", "5400s", "5400 S", "5.4e3", "90m", "90M", "90 min", "1.5h", "1h30m", " 1 hour 30 mins\r"]
    {
        assert_eq!(seconds(text), Ok(Some(5400.0)), "{text}");
    }
    assert_eq!([seconds("250ms"), seconds("2d")], [Ok(Some(0.25)), Ok(Some(172_800.0))]);
    for text in ["0", "0m", "Never"] {
        assert_eq!(seconds(text), Ok(None), "{text}");
    }
    for text in ["", "m", "-1", "-5m", "5x", "nan", "1h30", "99999999999999999999h"] {
        assert!(seconds(text).is_err(), "{text}");
    }
}

/// Each rank's standard error, from a job that joins twice.
fn warnings(variables: impl Fn(usize) -> Vec<(&'static str, String)>) -> Vec<String> {
    if rank().is_some() {
        (0..2).for_each(|_| ccl::init().unwrap().close().unwrap());
        std::process::exit(0);
    }
    let ranks = start_ranks(3, |rank, command| _ = command.envs(variables(rank)));
    succeed(ranks).into_iter().map(|end| end.stderr).collect()
}

#[test]
fn an_unknown_variable_warns_once_for_the_job_and_those_of_oneccl_do_not() {
    let printed = warnings(|rank| {
        let mut names = vec!["CCL_ALREDUCE", "CCL_ZE_ENABLE", "CCL_PROCESS_LAUNCHER", "CCL_ROOT"];
        names.extend((rank > 0).then_some("CCL_TIMEOTU"));
        names.into_iter().map(|name| (name, "1".into())).collect()
    });
    let expected = [
        "ccl warning: CCL_ALREDUCE is not a setting and is ignored; the nearest is CCL_ALLREDUCE\n",
        "ccl warning: rank 1: CCL_TIMEOTU is not a setting and is ignored; the nearest is CCL_TIMEOUT\n",
        "",
    ];
    assert_eq!(printed, expected);
}

#[test]
fn a_trace_folder_that_cannot_be_written_warns_once_for_the_job() {
    let printed = warnings(|_| vec![("CCL_TRACE", "/dev/null/trace".into())]).concat();
    assert!(
        printed.lines().count() == 1 && printed.contains("cannot write into /dev/null/trace"),
        "{printed}"
    );
}

#[test]
fn a_tuning_file_for_other_jobs_warns_once() {
    let with_rule_for = |ranks: usize| {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, format!("ccl-tuning 1\nallgather 1 {ranks} 0-max ring\n")).unwrap();
        warnings(|_| vec![("CCL_TUNING_FILE", file.path().display().to_string())]).concat()
    };
    if rank().is_some() {
        warnings(|_| Vec::new());
    }
    let printed = with_rule_for(8);
    assert_eq!(printed.lines().count(), 1, "{printed}");
    assert!(printed.contains("has no rule for 3 ranks on 1 host, only for 8 ranks on 1 host"), "{printed}");
    assert_eq!(with_rule_for(3), "");
}

#[test]
fn a_rank_that_cannot_join_still_warns() {
    if rank().is_some() {
        return drop(ccl::init().unwrap_err());
    }
    let mut command = test_support::rank_command(1, 2, test_support::free_port());
    let end = test_support::run(command.env("CCL_TIMEOUT", "100ms").env("CCL_TCP_IFCE", "lo")).success();
    assert_eq!(end.stderr.matches("CCL_TCP_IFCE is not a setting").count(), 1, "{end}");
}
