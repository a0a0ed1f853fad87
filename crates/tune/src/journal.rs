//! The record of every candidate, which `-o2` asks for.

use std::io;
use std::path::Path;

use serde::Serialize;
use tilehone_core::{Error, Result};
use tilehone_tables::{Content, OutputFile, escape};

use crate::job::{Outcome, Trial};

const HEADER: &str = "gfx,cu_num,op,M,N,K,expert,topk,options,libtype,kernel,status,\
                      predicted_us,screened_us,final_us,skewed_us,detail,card,driver,compiler\n";

/// A line under [`HEADER`]. For a MoE, M, N and K are the token count, `inter_dim` and `model_dim`.
#[derive(Serialize)]
struct Line<'a> {
    target: (&'a str, usize),
    key: &'a (&'static str, [usize; 3], [Option<usize>; 2], String),
    kernel: (&'static str, String, String),
    times_us: [Option<String>; 4],
    detail: String,
    device: [&'a str; 3],
}

/// A CSV file that grows by a shape at a time. Several processes may append to one.
pub struct Journal(OutputFile);

impl Journal {
    /// Refuses a file that cannot be written, or that holds something else.
    pub fn open(path: &Path) -> Result<Self> {
        OutputFile::open(path, Content::Results(&["op", "kernel", "status", "screened_us"])).map(Self)
    }

    /// Appends a shape's candidates: all of them, or on a full disk none.
    pub fn append(&self, outcome: &Outcome) -> Result<()> {
        let unwritable = |error| Error::Input(format!("cannot record the candidates of {}: {error}", outcome.problem));
        self.0.append(HEADER, &lines(outcome).map_err(unwritable)?)
    }
}

fn lines(Outcome { problem, device, trials, .. }: &Outcome) -> io::Result<Vec<u8>> {
    let weights = problem.weight_shape();
    let sizes = [problem.tokens(), weights.n, weights.k];
    let key = (problem.name(), sizes, [weights.experts, problem.size("topk")], problem.options());
    let mut writer = csv::WriterBuilder::new().has_headers(false).from_writer(Vec::new());
    for Trial { kernel, status, predicted_us, screened_us, final_us, skewed_us, detail } in trials {
        writer.serialize(Line {
            target: (&device.target.gfx, device.target.cu_num),
            key: &key,
            kernel: (kernel.libtype.name(), kernel.to_string(), status.to_string()),
            times_us: [predicted_us, screened_us, final_us, skewed_us].map(|us| us.map(|us| format!("{us:.3}"))),
            detail: escape::csv_cell(&detail.split_whitespace().collect::<Vec<_>>().join(" ")),
            device: [&device.card, &device.driver, &device.compiler],
        })?;
    }
    writer.into_inner().map_err(|error| error.into_error())
}
