//! report.html in headless Chromium, without a network.

use crate::{files::fixture, *};
use serde_json::json;
use test_support::loopback_only;

/// What probe.js saw.
fn browse(dir: &Path) -> Value {
    let (page, probed) = (fs::read_to_string(dir.join("report.html")).unwrap(), dir.join("probed.html"));
    fs::write(&probed, format!("{page}<script>{{{}}}</script>", include_str!("probe.js"))).unwrap();
    let mut chromium = Command::new("chromium");
    chromium.args([
        "--headless",
        "--no-sandbox",
        "--disable-gpu",
        "--window-size=1240,900",
        "--enable-logging=stderr",
        "--dump-dom",
    ]);
    chromium.arg(format!("--user-data-dir={}", dir.join("profile").display())).arg(probed);
    let end = run(loopback_only(&mut chromium)).success();
    assert!(
        !end.stderr.contains("Uncaught") && !end.stderr.contains("Content Security Policy"),
        "{}",
        end.stderr
    );
    let mut pieces = end.stdout.rsplit('@').nth(1).unwrap().split('%');
    let mut bytes = Vec::from(pieces.next().unwrap());
    for (escaped, rest) in pieces.map(|piece| piece.split_at(2)) {
        bytes.extend([u8::from_str_radix(escaped, 16).unwrap()].into_iter().chain(rest.bytes()));
    }
    serde_json::from_slice(&bytes).unwrap()
}

#[test]
#[ignore = "needs chromium"]
fn the_verdict_comes_first_and_the_timeline_zooms() {
    let dir = fixture("straggler");
    ccl_trace(dir.path()).success();
    let seen = browse(dir.path());
    assert!(
        seen["text"].as_str().unwrap().to_lowercase().starts_with("rank 3 came last to 100% of allreduces")
    );
    assert_eq!(
        seen["headings"],
        json!(["Timeline", "Waiting by rank", "Bandwidth by size", "Traffic from rank to rank", "Totals"])
    );
    assert_eq!(
        seen["counts"],
        json!({".bar": 4, ".late": 1, "circle": 4, ".cell": 12, "img, b": 0, "[src], [href]": 0})
    );
    assert!(number(&seen["waitingPixels"]) > 5000.0);
    assert_has(
        seen["tips"].as_str().unwrap(),
        &["allreduce #", "on rank 2", "4 MiB f32, avg", "waited ", "step"],
    );
    assert_eq!(seen["pictures"], json!([0, 1, 2, 3, 0]));
    assert!(
        seen["views"][0] != seen["views"][1] && seen["views"][1] != seen["views"][2],
        "{}",
        seen["views"]
    );
}

#[test]
#[ignore = "needs chromium"]
fn a_failed_job_shows_its_last_call() {
    let dir = fixture("failure");
    ccl_trace(dir.path()).success();
    let wanted = [
        "Where the job stopped",
        "job failed in barrier #",
        "Where it stopped",
        "device work",
        "did not finish",
    ];
    assert_has(browse(dir.path())["text"].as_str().unwrap(), &wanted);
}

#[test]
#[ignore = "needs chromium"]
fn names_stay_text() {
    let name = "</script><!--<b>\"&amp;'\\\u{1b}[2J\u{2028}{x}";
    let dir = record(1, |_| {
        let _range = ccl::range(name);
        sleep(Duration::from_millis(500));
        Ok(())
    });
    fs::write(dir.path().join("<img src=x>"), "?").unwrap();
    assert!(!ccl_trace(dir.path()).success().stdout.contains('\u{1b}'));
    assert_eq!(events(dir.path(), 0, "range")[0]["name"], name);
    let seen = browse(dir.path());
    assert_eq!(seen["counts"]["img, b"], 0);
    assert_has(seen["tips"].as_str().unwrap(), &[name]);
    assert_has(
        seen["text"].as_str().unwrap(),
        &["</script><!--<b>\"&amp;'", "<img src=x> is not a ccl trace"],
    );
}

#[test]
#[ignore = "needs chromium"]
fn a_long_trace_is_thinned_and_says_so() {
    let dir = record(1, |comm| (0..49_999).try_for_each(|_| comm.allreduce(&mut [0u8], Op::Sum)));
    assert_has(&ccl_trace(dir.path()).success().stdout, &["report.html (thinned to ", " of 50,000 events"]);
    assert_has(browse(dir.path())["text"].as_str().unwrap(), &["The timeline is thinned to ", "49,999"]);
}
