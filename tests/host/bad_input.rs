//! Bad arguments and settings are errors that name their cause.

use crate::{options, ranks};
use ccl::raw::{Call, Collective::*};
use ccl::{DataType, ErrorKind, Op, Result};
use ccl_core::{Settings, settings::Environment};
use std::ptr;

#[track_caller]
fn refused<T>(result: Result<T>, words: &str) {
    let Err(error) = result else { panic!("no error, where one should say {words:?}") };
    assert!(error.kind() == ErrorKind::InvalidArgument && error.to_string().contains(words), "{error}");
}

#[test]
fn bad_arguments_write_nothing_and_leave_the_communicator_working() {
    ranks(options(), 2, |comm| {
        let (input, mut output) = ([1.0f32; 8], [7.0f32; 8]);
        refused(comm.broadcast(&mut output, 2), "broadcast: root is 2, but the ranks are 0 to 1");
        refused(comm.gather(&mut output, usize::MAX), "root is");
        refused(comm.send(&input, 5, 0), "send: peer is 5");
        refused(comm.recv(&mut output, 2, 0), "recv: peer is 2");
        refused(
            comm.allreduce_into(&input[..7], &mut output, Op::Sum),
            "output has 8 elements, but 7 are needed",
        );
        refused(comm.allgather_into(&input, &mut output), "output has 8 elements, but 16 are needed");
        refused(
            comm.reduce_scatter(&mut output[..7], Op::Sum),
            "buffer has 7 elements, which 2 ranks cannot share",
        );
        refused(comm.allgatherv(&mut output, &[8]), "output_counts has 1 entries");
        refused(comm.allgatherv(&mut output, &[usize::MAX, 9]), "output_counts overflows");
        refused(comm.alltoallv_into(&input, &mut output, &[3, 5], &[4, 4]), "input_counts[");
        refused(comm.allreduce(&mut output, Op::BitXor), "op");
        refused(comm.start_allreduce(vec![1], Op::PreMulSum(0.5)).wait(), "op");
        refused(comm.group(|group| group.reduce(&mut output, Op::Sum, 9)), "root is 9");

        let data = output.as_mut_ptr().cast::<u8>();
        let raw = |collective, input, output, count| {
            // SAFETY: every one of these calls is refused.
            unsafe { comm.run(&Call::new(collective, input, output, count, DataType::F32)) }
        };
        refused(raw(Allreduce, data, data.wrapping_add(4), 4), "input and output overlap");
        refused(raw(Allgather, data.wrapping_add(4), data, 4), "input and output overlap");
        refused(raw(Allreduce, ptr::null(), data, 4), "input is null");
        refused(raw(Allreduce, data, data, usize::MAX / 2), "count overflows");
        refused(raw(Alltoall, data, data, usize::MAX / 2 + 1), "count overflows");

        assert_eq!(output, [7.0; 8]);
        comm.allreduce(&mut output, Op::Sum)?;
        assert_eq!(output, [14.0; 8]);
        Ok(())
    });
}

fn settings(variables: &[(&str, &str)]) -> Result<Settings> {
    Settings::new(variables.iter().copied().collect::<Environment>())
}

#[test]
fn a_bad_setting_names_the_variable_its_value_and_what_is_allowed() {
    for (name, value, allowed) in [
        ("CCL_ALLREDUCE", "rnig", "ring"),
        ("CCL_ALLREDUCE", "ring:9-1", "or a list such as"),
        ("CCL_ALLTOALLV", "bruck", "pairwise"),
        ("CCL_TIMEOUT", "-1", "seconds"),
        ("CCL_WORKER_COUNT", "many", "a whole number"),
        ("CCL_WORKER_AFFINITY", "1,,x", "0,2,4-7"),
        ("CCL_LOG_LEVEL", "loud", "debug"),
    ] {
        let error = options().set(name, value).local(1, |_| Ok(())).unwrap_err();
        let text = error.to_string();
        assert!(
            error.kind() == ErrorKind::Setting
                && text.contains(&format!("{name}={value}"))
                && text.contains(allowed),
            "{text}"
        );
    }
}

#[test]
fn algorithms_are_forced_by_range_as_people_type_them() {
    let settings =
        settings(&[("CCL_ALLREDUCE", " Ring ; Double-Tree : 4 KiB - 1m;nreduce:1048577-MAX;\r\n")]).unwrap();
    let forced = [0, 4095, 4096, 1 << 20, (1 << 20) + 1]
        .map(|bytes| settings.forced_algorithm(Allreduce, bytes).unwrap().name);
    assert_eq!(forced, ["ring", "ring", "double_tree", "double_tree", "two_shot"]);
}

#[test]
fn every_name_of_oneccl_is_accepted() {
    for (variables, names) in [
        ("ALLREDUCE", "direct rabenseifner nreduce ring ring_rma double_tree recursive_doubling 2d topo"),
        ("ALLGATHER ALLGATHERV", "direct naive ring flat multi_bcast topo"),
        ("ALLTOALL ALLTOALLV", "direct naive scatter topo"),
        ("BARRIER", "direct ring"),
        ("BCAST BROADCAST", "direct ring double_tree naive topo"),
        ("REDUCE", "direct rabenseifner ring tree double_tree topo"),
        ("REDUCE_SCATTER", "direct naive ring topo"),
    ] {
        for (variable, name) in
            variables.split(' ').flat_map(|variable| names.split(' ').map(move |name| (variable, name)))
        {
            assert_eq!(settings(&[(&format!("CCL_{variable}"), name)]).err(), None);
        }
    }
}

#[test]
fn a_group_that_fails_starts_none_of_its_calls_and_counts_them() {
    ranks(options(), 2, |comm| {
        let (mut sum, mut got, other) = ([1u8], [0u8], 1 - comm.rank());
        for way in 0..3 {
            let grouped = std::panic::AssertUnwindSafe(|| {
                comm.group(|group| {
                    group.recv(&mut got, other, 0)?;
                    group.allreduce(&mut sum, Op::Sum)?;
                    match way {
                        // The body takes no notice of the refusal.
                        0 => group.send(&[1u8], 9, 0).or(Ok(())),
                        1 => Err(ccl::Error::new(ccl::ErrorKind::InvalidArgument, "peer is 9")),
                        _ => std::panic::resume_unwind(Box::new(())),
                    }
                })
            });
            match std::panic::catch_unwind(grouped) {
                Ok(result) => refused(result, "peer is 9"),
                Err(_) => assert_eq!(way, 2),
            }
        }
        comm.barrier()?;
        assert_eq!((sum, comm.completed_calls()), ([1], 4));
        Ok(())
    });
}
