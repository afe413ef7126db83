//! What compiled programs rely on. A line of abi.txt is never changed or removed; `UPDATE=1` adds new ones.

use crate::{STRICT, Workbench, source};
use std::{collections::BTreeSet, fs};

fn exports(bench: &Workbench, flag: &str, library: &str) -> BTreeSet<String> {
    let names =
        bench.sh(&format!("nm {flag} --defined-only --format=just-symbols \"$CCL_ROOT/lib/{library}\""));
    names.lines().filter(|name| !name.starts_with("ccl_rs_private_")).map(str::to_owned).collect()
}

#[test]
#[ignore = "needs the installed tree"]
fn symbols_layouts_and_constants_are_as_listed() {
    let bench = Workbench::new();
    let (ours, all) = (exports(&bench, "-D", "libccl_rs.so"), exports(&bench, "-D", "libccl.so.2"));
    assert!(ours.iter().all(|name| name.starts_with("ccl_rs_")), "{ours:?}");
    assert_eq!(ours, exports(&bench, "-g", "libccl_rs.a"));
    assert!(ours.is_subset(&all));
    assert!(all.difference(&ours).all(|name| name.starts_with("oneccl")) && all.len() == ours.len() + 44);

    let layouts = bench.sh(r#"cat "$CCL_ROOT"/include/{ccl_rs.h,oneapi/ccl/v2/types.h} |
             grep -oP '\b(CCL_RS_|oneccl|ONECCL_)\w+(?= = )|#define \K(CCL_RS|ONECCL)_\w+(?= \(?-?\d+\)?$)' |
             sed 's/.*/CONSTANT(&)/' >constants.inc
           cc -I. "$PROGRAMS/layouts.c"; ./a.out"#);
    let found: BTreeSet<_> =
        all.iter().map(|name| format!("function {name}")).chain(layouts.lines().map(Into::into)).collect();

    let listed: BTreeSet<_> =
        fs::read_to_string(source("abi.txt")).unwrap().lines().map(Into::into).collect();
    let broken: Vec<_> = listed.difference(&found).collect();
    assert!(broken.is_empty(), "these are promised, and have changed or gone: {broken:#?}");
    if std::env::var_os("UPDATE").is_some() {
        return fs::write(source("abi.txt"), found.into_iter().map(|line| line + "\n").collect::<String>())
            .unwrap();
    }
    let new: Vec<_> = found.difference(&listed).collect();
    assert!(new.is_empty(), "to promise these too, run this with UPDATE=1: {new:#?}");
}

#[test]
#[ignore = "needs the installed tree"]
fn the_libraries_have_their_names_and_are_never_unloaded() {
    let bench = Workbench::new();
    for (link, soname) in [("libccl.so", "libccl.so.2"), ("libccl_rs.so", "libccl_rs.so.0")] {
        let dynamic = bench.sh(&format!("readelf --dynamic \"$CCL_ROOT/lib/{link}\""));
        assert!(
            dynamic.contains(&format!("soname: [{soname}]")) && dynamic.contains("NODELETE"),
            "{dynamic}"
        );
    }
}

#[test]
#[ignore = "needs the installed tree"]
fn the_headers_compile_without_a_warning() {
    let bench = Workbench::new();
    let c = "-include ccl_rs.h -include oneapi/ccl.h";
    let cpp = "-x c++ -include oneapi/ccl.h -include oneapi/ccl.hpp";
    fs::write(bench.path().join("use.c"), "onecclConfig_t config = ONECCL_CONFIG_INITIALIZER;\n").unwrap();
    for (standard, headers) in [("c99", c), ("c++11", cpp), ("c++20", cpp)] {
        bench.sh(&format!("cc -std={standard} {STRICT} -pedantic -Wshadow -fsyntax-only {headers} use.c"));
    }
}
