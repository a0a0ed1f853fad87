//! Shows how the cost of each table command, and of recording, grows when its input grows tenfold.
//!
//! `cargo bench -p tilehone-cli --bench growth [-- WORD]` runs the cases whose names have the word. A cost is a run's
//! time less that of the same command on one item, so that a fixed start-up cost cannot flatter a ratio.

use std::path::Path;
use std::process::{Command, ExitCode, Stdio};
use std::time::Instant;
use std::{env, fs};

use tilehone_core::{GemmProblem, Problem, Target, WeightLayout};
use tilehone_tables::{Recorder, Tables};

const SIZES: [usize; 2] = [2_000, 20_000];
/// The most that ten times the input may cost, as a multiple.
const LIMIT: f64 = 12.0;
/// The trial with the median growth is the one shown.
const TRIALS: usize = 15;
const TABLE: &str = "a8w8_blockscale_tuned_gemm.csv";
const AMD: &str = "--gfx gfx950 --cu-num 256";
const OURS: &str = "--gfx sm90_h100 --cu-num 132";

/// Each case's name, and its arguments in the folder that [`write_inputs`] fills.
fn cases() -> Vec<(&'static str, String)> {
    vec![
        ("check, rows", "check new".into()),
        ("check --base --additive, rows", "check new --base old --additive".into()),
        ("check --base, rows of one key", "check one_key_new --base one_key_old --additive".into()),
        ("diff, rows", "diff old new".into()),
        ("diff, rows of one key", "diff one_key_old one_key_new".into()),
        ("merge, rows", "merge old new -o /dev/null".into()),
        ("report --changed, rows", "report old new --changed -o /dev/null".into()),
        ("coverage, misses", format!("coverage -i misses.csv --tables ours {OURS}")),
        ("coverage, misses among scattered shapes", format!("coverage -i crossed.csv --tables scattered {OURS}")),
        ("coverage, misses by AITER's rules", format!("coverage -i misses.csv --tables old {AMD}")),
        ("coverage, values of M over 8192", format!("coverage -i large_m.csv --tables large_m {OURS}")),
        ("coverage, gaps in one shape by AITER's rules", format!("coverage -i large_m.csv --tables large_m {AMD}")),
        ("recording, shapes", "record".into()),
    ]
}

fn h100() -> Target {
    Target { gfx: "sm90_h100".into(), cu_num: 132 }
}

fn gemm(m: usize, n: usize) -> Problem {
    Problem::Gemm(GemmProblem::fp8(m, n, 256, WeightLayout::Plain))
}

fn write_inputs(folder: &Path, count: usize) {
    let write = |name: &str, header: &str, line: &dyn Fn(usize) -> String| {
        let path = folder.join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, (0..count).fold(format!("{header}\n"), |text, index| text + &line(index) + "\n")).unwrap();
    };
    let table = |name: &str, line: &dyn Fn(usize) -> String| {
        write(&format!("{name}/{TABLE}"), "gfx,cu_num,M,N,K,libtype,us,kernelName", line);
    };
    // Each shape has ten token counts, and every other row of the new table is retuned.
    let key = |index: usize| format!("{},{},256", 1 << (index % 10), 128 * (1 + index / 10));
    table("old", &|index| format!("gfx950,256,{},ck,900,ck_{}", key(index), index % 50));
    table("new", &|index| format!("gfx950,256,{},ck,{},ck_{}", key(index), 900 - index % 2, index % 60));
    table("one_key_old", &|index| format!("gfx950,256,1,128,256,ck,{},ck_a", 1 + index));
    table("one_key_new", &|index| format!("gfx950,256,1,128,256,ck,{}.5,ck_a", 1 + index));

    let candidates = tilehone::catalog_for(&h100()).unwrap().candidates(&h100(), &gemm(8192, 128));
    let kernel = &candidates[0].kernel;
    let ours = |key: String| format!("sm90_h100,132,{key},{},900,{kernel}", kernel.libtype);
    table("ours", &|index| ours(key(index)));
    write("misses.csv", "M,N,K", &|index| format!("1,{},384", 64 * (1 + index)));
    // Every row has an N and a K of its own, and each miss has one row's N and another's K.
    let scattered = |index: usize, k_of: usize| format!("1,{},{}", 128 * (1 + index), 128 * (1 + k_of * 7919 % count));
    table("scattered", &|index| ours(scattered(index, index)));
    write("crossed.csv", "M,N,K", &|index| scattered(index, index + count / 2));
    // Our lookup serves all these counts. For AITER's, a hit and a miss take turns.
    let large = |m: usize| format!("{},128,256", 8193 + m);
    table("large_m", &|index| format!("{}\ngfx950,256,{},ck,900,ck_a", ours(large(2 * index)), large(2 * index)));
    write("large_m.csv", "M,N,K", &|index| large(index));
}

/// Records `count` shapes, one call each, into a new list.
fn record(count: usize) {
    let (folder, target, tables) = (tempfile::tempdir().unwrap(), h100(), Tables::default());
    let recorder = Recorder::new(folder.path());
    (1..=count).for_each(|n| recorder.record(&tables, &target, &gemm(37, n)).unwrap());
}

/// The time of one run, in milliseconds.
fn time_ms(arguments: &str, folder: &Path, count: usize) -> f64 {
    let start = Instant::now();
    if arguments == "record" {
        record(count);
    } else {
        let mut command = Command::new(env!("CARGO_BIN_EXE_tilehone"));
        let ran = command.current_dir(folder).args(arguments.split(' ')).stdout(Stdio::null()).output().unwrap();
        assert!(matches!(ran.status.code(), Some(0 | 1)), "{arguments}: {}", String::from_utf8_lossy(&ran.stderr));
    }
    1e3 * start.elapsed().as_secs_f64()
}

fn main() -> ExitCode {
    // `cargo test --all-targets` runs this program too, but without the flag.
    if !env::args().any(|argument| argument == "--bench") {
        return ExitCode::SUCCESS;
    }
    let word = env::args().skip(1).find(|argument| !argument.starts_with('-')).unwrap_or_default();
    let inputs = [1, SIZES[0], SIZES[1]].map(|count| {
        let folder = tempfile::tempdir().unwrap();
        write_inputs(folder.path(), count);
        (folder, count)
    });
    println!("| Case | ms for {} | ms for {} | Growth |\n|---|--:|--:|--:|", SIZES[0], SIZES[1]);
    let mut status = ExitCode::SUCCESS;
    for (name, arguments) in cases().into_iter().filter(|(name, _)| name.contains(&word)) {
        // A trial sets ten small runs against one large one, so that a busy spell is as likely to fall on either.
        let trial = |_| {
            let [fixed, small, large] = inputs.each_ref().map(|(folder, count)| {
                let runs = SIZES[1] / SIZES[0].max(*count);
                (0..runs).map(|_| time_ms(&arguments, folder.path(), *count)).sum::<f64>() / runs as f64
            });
            (small - fixed, large - fixed)
        };
        let mut trials: Vec<(f64, f64)> = (0..TRIALS).map(trial).collect();
        trials.sort_by(|a, b| (a.1 / a.0).total_cmp(&(b.1 / b.0)));
        let (small, large) = trials[TRIALS / 2];
        println!("| {name} | {small:.0} | {large:.0} | {:.1}x |", large / small);
        if large > LIMIT * small {
            status = ExitCode::FAILURE;
        }
    }
    status
}
