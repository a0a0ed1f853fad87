//! Several devices at once. CPUs with different thread counts stand in for GPUs.

use std::collections::BTreeSet;

use tilehone_core::{GemmProblem, Problem, Result, WeightLayout};
use tilehone_tune::{Job, Launcher, Outcome, Pool, Report, Scheduler, Settings};

use super::{Desk, QUICK};

/// A worker that starts once `condition`, a shell command, succeeds.
fn device(desk: &Desk, threads: usize, faults: &str, condition: &str) -> Launcher {
    let environment = format!("TILEHONE_DISABLE= TILEHONE_THREADS={threads} TILEHONE_FAULTS={faults}");
    let script = format!(r#"cd "$1" && {condition} && exec env {environment} "$0" worker cpu"#);
    let command =
        vec!["sh".into(), "-c".into(), script.into(), env!("CARGO_BIN_EXE_tilehone").into(), desk.path("").into()];
    Launcher { device: format!("device {threads}"), command }
}

/// Tunes 16 token counts of one weight shape.
fn tune(pool: &mut Pool) -> Result<Vec<Outcome>> {
    let job = |m| Job::new(Problem::Gemm(GemmProblem::fp8(m, 128, 128, WeightLayout::Plain)));
    let mut outcomes = Vec::new();
    pool.run((1..=16).map(job).collect(), &Settings::default(), &mut |report| {
        if let Report::Done(outcome) = report {
            outcomes.push(*outcome);
        }
        Ok(())
    })?;
    outcomes.sort_by_key(|outcome| outcome.problem);
    assert!(outcomes.iter().map(|outcome| outcome.problem.tokens()).eq(1..=16));
    assert!(outcomes.iter().all(|outcome| outcome.winner.is_some()));
    Ok(outcomes)
}

#[test]
fn devices_share_the_shapes_and_one_that_does_not_start_is_left_out() {
    let desk = Desk::new();
    let devices = [device(&desk, 1, QUICK, "true"), device(&desk, 2, QUICK, "true"), device(&desk, 3, QUICK, "false")];
    let outcomes = tune(&mut Pool::start(&devices).unwrap()).unwrap();
    let used: BTreeSet<usize> = outcomes.iter().map(|outcome| outcome.device.target.cu_num).collect();
    assert_eq!(used, [1, 2].into());
}

#[test]
fn a_device_that_cannot_be_opened_again_hands_its_shapes_to_the_others() {
    let desk = Desk::new();
    let opens_once = |mark: &str| device(&desk, 2, "abort", &format!("! test -e {mark} && touch {mark}"));
    let outcomes = tune(&mut Pool::start(&[opens_once("a"), device(&desk, 1, QUICK, "true")]).unwrap()).unwrap();
    assert!(outcomes.iter().all(|outcome| outcome.device.target.cu_num == 1));

    let error = tune(&mut Pool::start(&[opens_once("b")]).unwrap()).unwrap_err();
    assert!(error.to_string().contains("cannot start a worker on device 2"), "{error}");
}
