//! A small registry, and rows to go with it.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use proptest::test_runner::{Config, RngSeed};
use tilehone_core::*;
use tilehone_tables::check::{Finding, Rule, Tree, check_against};
use tilehone_tables::{Measurement, Sheet, Table, Tables};

pub const GEMM_FILE: &str = "a8w8_blockscale_tuned_gemm.csv";
pub const GEMM_HEADER: &str = "gfx,cu_num,M,N,K,libtype,kernelId,splitK,us,kernelName,tflops,bw,errRatio,_tag";
pub const MOE_KEY: &str =
    "token,model_dim,inter_dim,expert,topk,act_type,dtype,q_dtype_a,q_dtype_w,q_type,use_g1u1,doweight_stage1";
pub const FP8_CELLS: &str =
    "ActivationType.Silu,torch.bfloat16,torch.float8_e4m3fn,torch.float8_e4m3fn,QuantType.per_1x128,1,0";

pub struct Registry;

static ENTRIES: LazyLock<Vec<Entry>> = LazyLock::new(|| {
    let (gemm, up, down) = (Role::Gemm, Role::MoeStage1, Role::MoeStage2);
    let names = [("wgmma_a", gemm), ("wgmma_b", gemm), ("mma_a", gemm), ("wgmma_up", up), ("wgmma_down", down)];
    let entry = |(name, role): (&str, Role)| Entry {
        libtype: Libtype::of_kernel(name).unwrap(),
        name: name.into(),
        role,
        block_m: 16,
        split_k: 1,
    };
    names.map(entry).into()
});

impl Catalog for Registry {
    fn libtypes(&self, target: &Target) -> Vec<Libtype> {
        if target.architecture() == "sm90" { vec![Libtype::Wgmma, Libtype::Mma] } else { Vec::new() }
    }

    fn entries(&self) -> &[Entry] {
        &ENTRIES
    }

    fn entry(&self, name: &str) -> Option<Entry> {
        ENTRIES.iter().find(|entry| entry.name == name).cloned()
    }

    fn fits(&self, _: &Target, problem: &Problem, _: &Kernel) -> Result<()> {
        match problem {
            Problem::Gemm(gemm) if gemm.n % 2 == 1 => Err(Error::Unsupported("N is odd".into())),
            _ => Ok(()),
        }
    }

    fn candidates(&self, _: &Target, _: &Problem) -> Vec<Candidate> {
        Vec::new()
    }

    fn warm(&self, _: &Target, _: &Problem, _: &Kernel) -> Result<usize> {
        Ok(0)
    }
}

pub fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Config::default() }
}

pub fn target(gfx: &str, cu_num: usize) -> Target {
    Target { gfx: gfx.into(), cu_num }
}

pub fn h100() -> Target {
    target("sm90_h100", 132)
}

pub fn gemm(m: usize) -> Problem {
    Problem::Gemm(GemmProblem::fp8(m, 512, 256, WeightLayout::Plain))
}

pub fn moe(token: usize, expert: usize, topk: usize) -> MoeProblem {
    MoeProblem {
        token,
        model_dim: 7168,
        inter_dim: 256,
        expert,
        topk,
        activation: Activation::Silu,
        dtype: Dtype::Bf16,
        activations: ActivationFormat::Fp8,
        weights: WeightFormat::Fp8,
        doweight_stage1: false,
    }
}

pub fn measured(problem: Problem, kernel: &str, us: f64) -> Measurement {
    let kernel: Kernel = kernel.parse().unwrap();
    let fallback = kernel.libtype == Libtype::Mma;
    Measurement { target: h100(), problem, kernel, fallback, us, us1: us * 0.6, bytes: 1e6, err1: 0.0, err_ratio: 0.0 }
}

/// A line for [`gemm`] on `device`, such as `sm90_h100,132`. An `mma` kernel's is a fallback row.
pub fn line_on(device: &str, m: usize, kernel: &str, us: &str) -> String {
    let libtype = kernel.split('_').next().unwrap();
    let id = if device.starts_with("gfx") { 0 } else { kernel_id(kernel) };
    let tag = if libtype == "mma" { "fallback" } else { "" };
    format!("{device},{m},512,256,{libtype},{id},1,{us},{kernel},0,0,0.0,{tag}")
}

pub fn line(m: usize, kernel: &str, us: &str) -> String {
    line_on("sm90_h100,132", m, kernel, us)
}

pub fn gemm_text(lines: &[String]) -> String {
    lines.iter().fold(format!("{GEMM_HEADER}\n"), |text, line| text + line + "\n")
}

pub fn table(name: &str, bytes: impl Into<Vec<u8>>) -> Result<Table> {
    Table::from_sheet(Sheet::parse(Path::new(name), bytes.into())?, false)
}

pub fn tables(lines: &[String]) -> Tables {
    Tables::default().with_tables([table(GEMM_FILE, gemm_text(lines))])
}

pub fn tree(files: &[(&str, impl AsRef<[u8]>)]) -> Tree {
    Tree::from_files(Path::new("tables"), files.iter().map(|(name, bytes)| ((*name).into(), bytes.as_ref().into())))
}

/// What the additive gate refuses in `tree`.
pub fn non_additions(tree: &Tree, base: &Tree) -> Vec<Finding> {
    let findings = check_against(tree, base, &[&Registry], true).unwrap().findings;
    findings.into_iter().filter(|finding| finding.rule == Rule::NotAdditive).collect()
}

pub fn write(folder: &Path, name: &str, bytes: impl AsRef<[u8]>) -> PathBuf {
    let path = folder.join(name);
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(&path, bytes).unwrap();
    path
}

pub fn names_in(folder: &Path) -> Vec<String> {
    let mut names: Vec<_> =
        fs::read_dir(folder).unwrap().map(|e| e.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    names
}
