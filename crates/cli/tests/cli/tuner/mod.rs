//! `tune` and the other commands that run kernels, on the CPU.
//!
//! No test depends on how fast a kernel is: where times decide, `timed` candidates put them on a simulated clock.

mod choosing;
mod commands;
mod devices;
mod flags;
mod formats;
mod libraries;
mod survival;

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

use crate::support::{Ran, run, tilehone};

/// A correct candidate that is as fast as the real ones. With it, races take no real time.
const QUICK: &str = "timed1000x1000";
const MOE_HEADER: &str =
    "token,model_dim,inter_dim,expert,topk,act_type,dtype,q_dtype_a,q_dtype_w,q_type,use_g1u1,doweight_stage1";

type Record = HashMap<String, String>;

/// A folder to run commands in.
struct Desk(TempDir);

impl Desk {
    fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    /// With `shapes.csv`: these token counts of a small GEMM.
    fn with_gemms(tokens: impl IntoIterator<Item = usize>) -> Self {
        let desk = Self::new();
        desk.list_gemms("shapes.csv", tokens);
        desk
    }

    /// With `shapes.csv`: one FP8 MoE, given as `token,model_dim,inter_dim,expert,topk`.
    fn with_moe(sizes: &str) -> Self {
        let options = "ActivationType.Silu,torch.bfloat16,torch.float8_e4m3fn,torch.float8_e4m3fn,QuantType.per_1x128";
        let desk = Self::new();
        desk.write("shapes.csv", &format!("{MOE_HEADER}\n{sizes},{options},1,0\n"));
        desk
    }

    fn list_gemms(&self, name: &str, tokens: impl IntoIterator<Item = usize>) {
        self.write(name, &tokens.into_iter().fold("M,N,K\n".into(), |list, m| format!("{list}{m},256,256\n")));
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn write(&self, name: &str, text: &str) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), text).unwrap();
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    /// The rows of a CSV file, every one of which must be whole.
    fn rows(&self, name: &str) -> Vec<Record> {
        parse(&self.read(name))
    }

    fn column(&self, name: &str, column: &str) -> Vec<String> {
        self.rows(name).iter().map(|row| row[column].clone()).collect()
    }

    /// A command line on the CPU, with these faulty candidates.
    fn command(&self, faults: &str, line: &str) -> Command {
        let mut command = tilehone();
        command.args(line.split(' ')).current_dir(self.0.path());
        if !line.starts_with("warm") && !line.starts_with("check") && !line.contains("--device") {
            command.args(["--device", "cpu"]);
        }
        command.env("TILEHONE_FAULTS", faults).env("TILEHONE_THREADS", "1").env("TMPDIR", self.0.path());
        command
    }

    fn run(&self, faults: &str, line: &str) -> Ran {
        run(&mut self.command(faults, line))
    }

    /// Tunes `shapes.csv` into `table.csv`, with `journal.csv`.
    fn tune(&self, faults: &str, flags: &str) -> Ran {
        self.run(faults, format!("tune -i shapes.csv -o table.csv -o2 journal.csv {flags}").trim_end())
    }

    /// The statuses that the journal gives a faulty candidate.
    fn statuses(&self, fault: &str) -> Vec<String> {
        let rows = self.rows("journal.csv").into_iter();
        let rows = rows.filter(|row| row["kernel"].ends_with(&format!("_faulty_{fault}")));
        rows.map(|row| row["status"].clone()).collect()
    }
}

fn parse(csv: &str) -> Vec<Record> {
    csv::Reader::from_reader(csv.as_bytes()).deserialize().map(Result::unwrap).collect()
}

fn examples() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../examples/shapes")
}

#[track_caller]
fn says(text: &str, part: &str) {
    assert!(text.contains(part), "`{part}` is not in:\n{text}");
}
