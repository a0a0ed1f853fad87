//! Bad candidates, killed tuners, full disks and company.

use std::fs;
use std::io::{BufRead, BufReader, Lines};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, ChildStderr, Command, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use super::{Desk, QUICK, says};
use crate::support::run;

/// A tuning in the background, which is killed when dropped.
struct Running {
    child: Child,
    log: Lines<BufReader<ChildStderr>>,
}

impl Running {
    fn start(desk: &Desk, faults: &str) -> Self {
        let mut command = desk.command(faults, "tune -i shapes.csv -o table.csv");
        let mut child = command.stdout(Stdio::null()).stderr(Stdio::piped()).process_group(0).spawn().unwrap();
        Self { log: BufReader::new(child.stderr.take().unwrap()).lines(), child }
    }

    /// Waits until this many shapes are saved.
    fn reach(&mut self, shapes: usize) {
        let mark = format!("[{shapes}/");
        assert!(self.log.any(|line| line.unwrap().starts_with(&mark)), "the tuning ended early");
    }

    fn worker(&self) -> u32 {
        let parent = format!("PPid:\t{}\n", self.child.id());
        let pids = fs::read_dir("/proc").unwrap().filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
        pids.into_iter().find(|&pid| status(pid).contains(&parent)).expect("a worker is running")
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

fn status(pid: u32) -> String {
    fs::read_to_string(format!("/proc/{pid}/status")).unwrap_or_default()
}

fn wait_until_gone(pid: u32) {
    let start = Instant::now();
    while !status(pid).is_empty() && !status(pid).contains("(zombie)") {
        assert!(start.elapsed() < Duration::from_secs(60), "worker {pid} outlived its parent");
        sleep(Duration::from_millis(5));
    }
}

fn tokens(desk: &Desk) -> Vec<usize> {
    desk.column("table.csv", "M").iter().map(|m| m.parse().unwrap()).collect()
}

#[test]
fn a_bad_candidate_is_recorded_and_never_chosen() {
    let desk = Desk::with_gemms([40]);
    let faults = [
        ("abort", "fault"),
        ("late", "fault"),
        ("killed", "out_of_memory"),
        ("greedy", "out_of_memory"),
        ("lastrow", "wrong"),
        ("zeros", "wrong"),
        ("idle", "wrong"),
    ];
    let ran = desk.tune(&format!("{},{QUICK}", faults.map(|(fault, _)| fault).join(",")), "").exits(0);
    for (fault, status) in faults {
        assert_eq!(desk.statuses(fault), [status], "{fault}");
        says(&ran.stderr, &format!("_faulty_{fault} is out ({status})"));
    }
    desk.run(QUICK, "verify table.csv").exits(0);
}

#[test]
fn a_hung_candidate_costs_one_timeout_for_all_its_weights() {
    let desk = Desk::with_gemms([1, 2]);
    desk.tune("spin", "--timeout 3").exits(0);
    assert_eq!(desk.statuses("spin"), ["hang", "quarantined"]);
    says(&desk.run("", "verify table.csv").exits(0).stdout, "2/2 OK");
}

#[test]
fn a_moe_that_is_wrong_in_one_token_is_not_chosen() {
    let desk = Desk::with_moe("33,256,128,4,2");
    desk.tune(&format!("lastrow,{QUICK}"), "").exits(0);
    assert_eq!(desk.statuses("lastrow"), ["wrong"]);
    says(&desk.read("journal.csv"), "row 32 has relative L2 error");
}

#[test]
fn a_shape_with_no_correct_candidate_gets_no_row() {
    let desk = Desk::with_gemms([1, 2]);
    let ran = desk.tune(&format!("alone,zeros,{QUICK}@2"), "").exits(1);
    says(&ran.stderr, "shapes.csv:2: M=1 N=256 K=256 gets no row: no candidate passed");
    assert_eq!(tokens(&desk), [2]);
}

#[test]
fn a_shape_too_large_for_memory_fails_alone() {
    let desk = Desk::new();
    desk.write("shapes.csv", "M,N,K\n1,16777216,16777216\n1,256,256\n");
    says(&desk.tune(QUICK, "").exits(1).stderr, "shapes.csv:2: M=1 N=16777216 K=16777216 gets no row: cannot allocate");
    assert_eq!(desk.column("table.csv", "N"), ["256"]);
}

#[test]
fn shapes_that_end_every_worker_fail_without_a_candidate_being_blamed() {
    let desk = Desk::with_gemms(1..=4);
    let ran = desk.tune("reference", "").exits(1);
    says(&ran.stdout, "0 shapes saved, 0 tuned already, 4 failed");
    says(&ran.stderr, "M=2 N=256 K=256 gets no row: the worker ended with signal: 6");
    says(&ran.stderr, "M=3 N=256 K=256 gets no row: not tried");
    assert!(!ran.stderr.contains("is out"));
}

#[test]
fn a_rerun_after_a_kill_does_only_what_is_left_and_no_worker_remains() {
    for signal in ["KILL", "INT"] {
        let desk = Desk::with_gemms(1..=6);
        let mut tuning = Running::start(&desk, &format!("{QUICK},spin@3"));
        tuning.reach(2);
        let (worker, group) = (tuning.worker(), tuning.child.id());
        // A shell's background job ignores Ctrl-C, and so would a tuner that such a test run started.
        let ignored =
            status(group).lines().any(|line| line.starts_with("SigIgn") && line.ends_with(['2', '3', '6', '7']));
        let signal = if ignored { "KILL" } else { signal };
        run(Command::new("sh").args(["-c", &format!("kill -s {signal} -- -{group}")])).exits(0);
        assert!(tuning.child.wait().unwrap().signal().is_some());
        wait_until_gone(worker);

        let before = desk.read("table.csv");
        assert_eq!(tokens(&desk), [1, 2]);
        says(&desk.tune(QUICK, "").exits(0).stdout, "4 shapes saved, 2 tuned already, 0 failed");
        assert!(desk.read("table.csv").starts_with(&before));
        assert_eq!(tokens(&desk), [1, 2, 3, 4, 5, 6]);
    }
}

#[test]
fn a_hundred_kills_at_random_moments_each_leave_a_whole_table() {
    let (desk, mut rng) = (Desk::new(), fastrand::Rng::with_seed(6));
    let list = |shapes: usize| {
        let rows: String = (0..shapes).map(|shape| format!("{},{},128\n", 1 + shape % 4, 64 + shape / 4)).collect();
        desk.write("shapes.csv", &format!("M,N,K\n{rows}"));
    };
    let (mut saved, mut kills) = (Vec::new(), 0);
    while kills < 100 {
        list(saved.len() + 40);
        let mut tuning = Running::start(&desk, QUICK);
        // Half of the kills fall in the start-up or soon after, and half among the saves.
        if rng.bool() {
            tuning.reach(1);
        }
        sleep(Duration::from_micros(rng.u64(..30_000)));
        tuning.child.kill().unwrap();
        kills += usize::from(tuning.child.wait().unwrap().signal().is_some());

        let rows = if desk.path("table.csv").exists() { desk.rows("table.csv") } else { Vec::new() };
        assert!(saved.iter().all(|row| rows.contains(row)), "kill {kills} lost a row");
        assert!(rows.iter().all(|row| row["us"].parse::<f64>().is_ok()), "kill {kills} left half a row");
        saved = rows;
    }
    let shapes = saved.len() + 40;
    list(shapes);
    says(&desk.tune(QUICK, "").exits(0).stdout, &format!("40 shapes saved, {} tuned already", saved.len()));
    let rows = desk.rows("table.csv");
    let keys: std::collections::HashSet<_> = rows.iter().map(|row| (&row["M"], &row["N"])).collect();
    assert_eq!((rows.len(), keys.len()), (shapes, shapes));
    assert_eq!(fs::read_dir(desk.path("")).unwrap().count(), 3, "a draft was left behind");
}

#[test]
fn a_full_disk_leaves_a_whole_table_to_go_on_from() {
    let desk = Desk::with_gemms(1..=20);
    let tuner = desk.command(QUICK, "tune -i shapes.csv -o table.csv");
    let mut limited = Command::new("sh");
    limited
        .args(["-c", r#"trap '' XFSZ; ulimit -f 1; exec "$@""#, "sh"])
        .arg(tuner.get_program())
        .args(tuner.get_args());
    limited.envs(tuner.get_envs().filter_map(|(name, value)| Some((name, value?)))).current_dir(desk.path(""));
    says(&run(&mut limited).exits(2).stderr, "table.csv: cannot be written");
    let saved = tokens(&desk).len();
    assert!((1..20).contains(&saved));
    says(&desk.tune(QUICK, "").exits(0).stdout, &format!("{saved} tuned already"));
    assert_eq!(tokens(&desk), Vec::from_iter(1..=20));
}

#[test]
fn several_tuners_share_one_table_and_one_journal() {
    let desk = Desk::new();
    std::thread::scope(|scope| {
        for tuner in 0..4 {
            let (desk, list) = (&desk, format!("list{tuner}.csv"));
            desk.list_gemms(&list, 1 + 6 * tuner..=8 + 6 * tuner);
            scope.spawn(move || desk.run(QUICK, &format!("tune -i {list} -o table.csv -o2 journal.csv")).exits(0));
        }
    });
    assert_eq!(tokens(&desk), Vec::from_iter(1..=26));
    assert!(desk.statuses(QUICK).len() >= 26);
}

#[test]
fn memory_stays_flat_over_200_shapes() {
    // The last shapes are no larger than the first, and the very last holds the worker still.
    let desk = Desk::with_gemms((1..=200).rev().chain([201]));
    let mut tuning = Running::start(&desk, &format!("{QUICK},spin@201"));
    let mut peak_kb = |shapes| {
        tuning.reach(shapes);
        let status = status(tuning.worker());
        let line = status.lines().find(|line| line.starts_with("VmHWM")).unwrap();
        line.split_whitespace().nth(1).unwrap().parse::<usize>().unwrap()
    };
    let (early, late) = (peak_kb(20), peak_kb(200));
    assert!(late <= early + 4096, "{early} kB after 20 shapes, but {late} kB after 200");
}
