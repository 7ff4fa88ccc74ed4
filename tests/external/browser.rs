//! The page as headless Chromium lays it out and runs it.

use std::fs;

use serde_json::{Value, json};

use crate::{
    stepped::uneven,
    story::{HOSTILE, Story, assert_says, hostile, trainer, training},
    support::succeeded,
};

const FLAGS: [&str; 7] = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
];

/// Goes before the page's own content, to see whatever goes wrong in it.
const WATCH: &str = r#"<script>
const faults = [];
window.alert = () => faults.push("alert");
addEventListener("error", (event) => faults.push(event.message ?? "a load failed"), true);
addEventListener("securitypolicyviolation", (event) => faults.push(event.blockedURI));
</script>"#;

/// Moves the pointer across each chart, then replaces the page with what it saw.
const LOOK: &str = r#"<script>
addEventListener("load", () => {
  const plot = document.querySelector(".plot"), box = plot.getBoundingClientRect(), tips = new Set();
  document.querySelectorAll("details.inside").forEach((inside) => (inside.open = true));
  for (const chart of document.querySelectorAll(".plot")) {
    for (let x = 0; x < box.width; x += chart === plot ? 1 : 8) {
      chart.dispatchEvent(new PointerEvent("pointermove", { clientX: box.left + x, clientY: box.top + 9 }));
      tips.add(document.getElementById("tip").innerText);
    }
  }
  const cells = [...document.querySelectorAll(".icicle")].slice(0, 1).flatMap((icicle) => [...icicle.children]);
  const heights = () => cells.map((cell) => `${cell.textContent} ${Math.round((100 * cell.offsetHeight) / cell.parentNode.offsetHeight)}%`).join(" ");
  const whole = heights();
  cells[2]?.click();
  const drag = (kind, part) => plot.dispatchEvent(new PointerEvent(kind, { clientX: box.left + box.width * part, bubbles: true }));
  const views = [() => (drag("pointerdown", 0.5), drag("pointerup", 0.75)), () => plot.parentNode.querySelector("button").click()].map((act) => {
    act();
    const { x, width } = plot.querySelector("svg").viewBox.baseVal;
    return [x, width].map(Math.round);
  });
  const seen = {
    views,
    beside: plot.parentNode.querySelector("figcaption").getBoundingClientRect().left >= box.right,
    whole,
    zoomed: heights(),
    faults,
    tips: [...tips].join(" "),
    text: document.body.innerText,
    fills: [...plot.querySelectorAll("path")].map((path) => getComputedStyle(path).fill).reverse(),
    unpainted: [...document.querySelectorAll("path")].filter((path) => getComputedStyle(path).fill === "rgb(0, 0, 0)").length,
    tallest: Math.max(...[...plot.querySelectorAll("path")].map((path) => path.getBoundingClientRect().height)) / box.height,
    loads: performance.getEntriesByType("resource").length + document.images.length,
    overflows: document.documentElement.scrollWidth > innerWidth,
  };
  document.body.textContent = `SEEN${JSON.stringify(seen).replace(/[<>&\xa0]/g, (c) => `\\u00${c.charCodeAt(0).toString(16)}`)}SEEN`;
});
</script>"#;

fn browse(story: &Story) -> Value {
    let sandbox = story.sandbox();
    let page = sandbox.stdout(&["report", "a.vrs", "--html", "-"]);
    fs::write(sandbox.path("a.html"), page.replacen("<title>", &format!("{WATCH}<title>"), 1) + LOOK).unwrap();
    let mut chromium = sandbox.command("chromium");
    chromium.args(FLAGS).arg(format!("--user-data-dir={}", sandbox.path("profile").display()));
    chromium.args(nix::unistd::geteuid().is_root().then_some("--no-sandbox"));
    chromium.args(["--window-size=1200,900", "--dump-dom"]).arg(sandbox.path("a.html"));
    let dom = succeeded(&chromium.output().expect("this test needs chromium"));
    let seen: Value = serde_json::from_str(dom.rsplit("SEEN").nth(1).unwrap()).unwrap();
    assert_eq!((&seen["faults"], &seen["loads"], &seen["overflows"]), (&json!([]), &json!(0), &json!(false)));
    seen
}

#[test]
#[ignore = "needs Chromium"]
fn the_page_draws_its_bands_and_shows_values_on_hover() {
    let seen = browse(training(2_048).exit(0));
    let fills =
        ["rgb(127, 127, 159)", "rgb(204, 121, 167)", "rgb(0, 114, 178)", "rgb(230, 159, 0)", "rgb(86, 180, 233)"];
    assert_eq!(seen["fills"], json!(fills));
    assert_eq!((&seen["views"], &seen["beside"]), (&json!([[1600, 800], [0, 800]]), &json!(true)));
    assert!((0.9..1.0).contains(&seen["tallest"].as_f64().unwrap()));
    assert_says(
        seen["tips"].as_str().unwrap(),
        &[
            "5.0 GiB unattributed 0 B cached 0 B workspace 2.2 GiB model 2.0 GiB libraries 198 MiB context 610 MiB",
            "context 610 MiB trained",
        ],
    );
    assert_says(seen["text"].as_str().unwrap(), &["peak 5.0 GiB", "deleted", "Why is it still here?", "train.py:30"]);
}

#[test]
#[ignore = "needs Chromium"]
fn a_click_zooms_the_icicle_to_a_module() {
    let seen = browse(trainer(3_000).exit(0));
    assert_says(seen["whole"].as_str().unwrap(), &["layers.* 4.3 GiB 80% mlp 3.5 GiB 65%", "head 300 MiB 5%"]);
    assert_says(seen["zoomed"].as_str().unwrap(), &["layers.* 4.3 GiB 100% mlp 3.5 GiB 82%", "head 300 MiB 0%"]);
    assert_says(seen["text"].as_str().unwrap(), &["3 steps finished.", "the job's own cap 10.0 GiB", "By stack"]);
}

#[test]
#[ignore = "needs Chromium"]
fn the_page_has_the_steps_and_what_is_alive_inside_one_under_the_pointer() {
    let seen = browse(uneven("Net.layers.*.mlp").exit(0));
    assert_eq!(seen["unpainted"], 0);
    assert_says(
        seen["text"].as_str().unwrap(),
        &[
            "40 steps and 3 batches of evaluation",
            "step 31: input [32, 2560], not [32, ~450]",
            "Inside step 41, input [32, 3200] failed",
            "forward backward layers.*",
            "forward: mlp",
            "10.00 forward in layers.*.mlp train.py:28 loss = model(ids)",
        ],
    );
    assert_says(
        seen["tips"].as_str().unwrap(),
        &[
            "step 31 peak 11.56 GiB floor 1.56 GiB input [32, 2560]",
            "evaluation after step 20 batches 3 peak 13.00 GiB",
            "backward in layers.*.mlp 6.56 GiB forward in layers.*.mlp train.py:28 5.00 GiB parameters 0.98 GiB",
        ],
    );
    let seen = browse(uneven(HOSTILE).exit(0));
    assert_says(seen["tips"].as_str().unwrap(), &["`<b>`&amp;"]);
}

#[test]
#[ignore = "needs Chromium"]
fn hostile_names_are_only_text_in_a_browser() {
    let seen = browse(&hostile());
    for shown in ["text", "tips"] {
        assert_says(seen[shown].as_str().unwrap(), &["</script>"]);
    }
}
