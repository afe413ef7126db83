//! Our headers against Intel's, name by name. docs/from-oneccl.md lists what stays out.

use crate::{Workbench, source};
use std::{collections::BTreeSet, fs};
use test_support::{component, run};

/// What Intel's headers offer: the names that they bring into the namespace `ccl`, and their functions.
const CPP_NAMES: &str = r#"
    grep -rhoP '^using v1::\K\w+' "$INTEL"
    grep -hoP '^\w[\w<>:]* (CCL_API )?\K\w+(?=\()' "$INTEL"/ccl/{api_functions,type_traits,device_type_traits}.hpp
    grep -hoP '^using \K\w+(?= =)' "$INTEL"/ccl/aliases.hpp"#;

/// The members of the classes that programs hold, as `CLASS::member`.
const MEMBERS: &str = r#"
    for class in communicator context device event kvs stream; do
        sed -n "/^class \(CCL_API \)\?$class .*:/,/^private:/p" "$INTEL/ccl/$class.hpp" |
            grep -oP '^    (?!template|return|using)[\w:<>& ]+ \K\w+(?=\()' | grep -vx "$class" | sed "s/^/$class::/"
    done"#;

/// Functions, types, enumerators and macros of the C API. Comments go first, since they name things too.
const C_NAMES: &str = r#"
    cat "$ROOT"/ccl.h "$ROOT"/ccl/v2/*.h* | cc -fpreprocessed -dD -E -P -w -x c++ - | grep -oP '\b(oneccl[A-Z]|ONECCL_)\w+'"#;

#[test]
#[ignore = "needs the installed tree and oneccl-headers"]
fn each_of_intels_names_is_declared_or_listed_as_left_out() {
    let bench = Workbench::new();
    let intel = component("oneccl-headers").join("include/oneapi");
    let names = |script: &str| -> BTreeSet<String> {
        let found = run(bench.command(script).env("INTEL", &intel)).success().stdout;
        found.lines().map(Into::into).collect()
    };
    let page = fs::read_to_string(source("../docs/from-oneccl.md")).unwrap();
    let left_out = page.split("\n## ").find(|section| section.starts_with("What is left out")).unwrap();
    let is_listed = |name: &String| left_out.contains(&format!("`{name}`"));

    let ours = names(&format!("ROOT=$CCL_ROOT/include/oneapi; {C_NAMES}"));
    let intels = names(&format!("ROOT=$INTEL; {C_NAMES}"));
    let missing: Vec<_> = intels.difference(&ours).filter(|name| !is_listed(name)).collect();
    assert!(
        intels.len() > 100 && missing.is_empty(),
        "of {} names, these are missing: {missing:?}",
        intels.len()
    );

    let (free, members) = (names(CPP_NAMES), names(MEMBERS));
    assert!(free.len() > 100 && members.len() > 15, "{free:?} {members:?}");
    let mut program = String::from("#include <oneapi/ccl.hpp>\n");
    for name in free.iter().filter(|name| !is_listed(name)) {
        program += &format!("namespace names {{ using ccl::{name}; }}\n");
    }
    // The classes cannot all be derived from, so a member is looked for in the header of its class.
    let headers = bench.sh(r#"cat "$CCL_ROOT"/include/oneapi/ccl/{communicator,event,kvs,stream}.hpp"#);
    let is_declared = |member: &String| headers.contains(&format!("{}(", member.rsplit(':').next().unwrap()));
    let missing: Vec<_> =
        members.iter().filter(|member| !is_declared(member) && !is_listed(member)).collect();
    assert!(missing.is_empty(), "these members are missing: {missing:?}");
    fs::write(bench.path().join("names.cpp"), program).unwrap();
    bench.sh("c++ -fsyntax-only names.cpp");
}
