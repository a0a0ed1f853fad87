//! The record of every candidate, which `-o2` asks for.

use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use serde::Serialize;
use tilehone_core::{Error, MoeProblem, Problem, Result, WeightLayout};

use crate::{Outcome, Trial};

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
pub struct Journal {
    path: PathBuf,
    file: File,
}

impl Journal {
    /// Opens or creates a journal, and refuses a file that holds something else.
    pub fn open(path: &Path) -> Result<Self> {
        let open = || {
            path.parent().map_or(Ok(()), fs::create_dir_all)?;
            let mut file = File::options().read(true).append(true).create(true).open(path)?;
            let mut start = Vec::new();
            Read::by_ref(&mut file).take(HEADER.len() as u64 + 3).read_to_end(&mut start)?;
            let start = String::from_utf8_lossy(&start);
            let start = start.trim_start_matches('\u{feff}');
            if HEADER.starts_with(start) || start.starts_with(HEADER.trim_end()) {
                return Ok(file);
            }
            Err(io::Error::other("it holds something else; name another file"))
        };
        open().map(|file| Self { path: path.into(), file }).map_err(|error| unwritable(path, &error))
    }

    /// Appends a shape's candidates: all of them, or on a full disk none.
    pub fn append(&mut self, outcome: &Outcome) -> Result<()> {
        let appended = lines(outcome).and_then(|lines| {
            self.file.lock()?;
            let written = self.write(&lines);
            self.file.unlock().and(written)
        });
        appended.map_err(|error| unwritable(&self.path, &error))
    }

    fn write(&mut self, lines: &[u8]) -> io::Result<()> {
        let end = self.file.seek(SeekFrom::End(0))?;
        let lead = match end {
            0 => HEADER,
            _ => {
                let mut last = [0];
                self.file.seek(SeekFrom::End(-1)).and_then(|_| self.file.read_exact(&mut last))?;
                if last == *b"\n" { "" } else { "\n" }
            }
        };
        self.file.write_all(&[lead.as_bytes(), lines].concat()).inspect_err(|_| drop(self.file.set_len(end)))
    }
}

/// The part of a MoE's key that is not sizes, in a few words: `w=mxfp4 a=mxfp8 silu bf16`.
pub fn moe_options(problem: &MoeProblem) -> String {
    let MoeProblem { weights, activations, activation, dtype, .. } = problem;
    let quantized = activations.scheme().map_or_else(|| format!("{dtype:?}"), |_| format!("{activations:?}"));
    let early = if problem.doweight_stage1 { " doweight_stage1" } else { "" };
    format!("w={weights:?} a={quantized} {activation:?} {dtype:?}{early}").to_lowercase()
}

fn lines(Outcome { problem, device, trials, .. }: &Outcome) -> io::Result<Vec<u8>> {
    let key = match problem {
        Problem::Gemm(p) => {
            let options = if p.layout == WeightLayout::Preshuffled { "preshuffled" } else { "" };
            ("gemm", [p.m, p.n, p.k], [None; 2], options.into())
        }
        Problem::Moe(p) => ("moe", [p.token, p.inter_dim, p.model_dim], [Some(p.expert), Some(p.topk)], moe_options(p)),
    };
    let mut writer = csv::WriterBuilder::new().has_headers(false).from_writer(Vec::new());
    for Trial { kernel, status, predicted_us, screened_us, final_us, skewed_us, detail } in trials {
        writer.serialize(Line {
            target: (&device.target.gfx, device.target.cu_num),
            key: &key,
            kernel: (kernel.libtype.name(), kernel.to_string(), status.to_string()),
            times_us: [predicted_us, screened_us, final_us, skewed_us].map(|us| us.map(|us| format!("{us:.3}"))),
            detail: detail.split_whitespace().collect::<Vec<_>>().join(" "),
            device: [&device.card, &device.driver, &device.compiler],
        })?;
    }
    writer.into_inner().map_err(|error| error.into_error())
}

fn unwritable(path: &Path, error: &io::Error) -> Error {
    Error::Input(format!("cannot record the candidates in {}: {error}", path.display()))
}
