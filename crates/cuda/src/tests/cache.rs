//! The kernel cache as several processes, a crash and a container leave it.

use std::path::Path;
use std::process::{Command, Stdio};
use std::{env, fs};

use tilehone_core::{Dtype, GemmProblem, Problem, QuantScheme, WeightLayout};

use super::{chip, h100, has_nvrtc, schemes};
use crate::catalog::{catalog, sources};
use crate::chip::Arch;
use crate::quantize;
use crate::runtime::Source;
use crate::runtime::cache::Cache;

/// Tells a copy of this test program to fetch the kernel from `TILEHONE_CACHE` and do no more.
const CHILD: &str = "TILEHONE_TEST_CACHE_CHILD";
const PARENT_TEST: &str = "tests::cache::eight_processes_share_an_empty_cache_which_then_serves_without_nvrtc";

fn kernel() -> Source {
    quantize::source(QuantScheme::FP8_ROWS, Dtype::Bf16, false)
}

fn entries(cache: &Path) -> Vec<std::path::PathBuf> {
    let inside = |folder: &Path| fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect::<Vec<_>>();
    inside(cache).iter().flat_map(|folder| inside(folder)).collect()
}

fn child(cache: &Path) -> Command {
    let mut command = Command::new(env::current_exe().unwrap());
    command.args(["--exact", PARENT_TEST, "--nocapture"]).env(CHILD, "1").env("TILEHONE_CACHE", cache);
    command.stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

#[test]
fn eight_processes_share_an_empty_cache_which_then_serves_without_nvrtc() {
    if env::var_os(CHILD).is_some() {
        return println!("compiled: {}", kernel().warm(Arch::HOPPER, Cache::from_env().as_ref()).unwrap());
    }
    if !has_nvrtc() {
        return;
    }
    let cache = tempfile::tempdir().unwrap();
    let without_nvrtc = || child(cache.path()).env("TILEHONE_NVRTC", "none").output().unwrap();
    let refusal = String::from_utf8(without_nvrtc().stderr).unwrap();
    assert!(refusal.contains("not in the kernel cache") && refusal.contains("pip install"), "{refusal}");

    let children: Vec<_> = (0..8).map(|_| child(cache.path()).spawn().unwrap()).collect();
    let outputs: Vec<_> = children.into_iter().map(|child| child.wait_with_output().unwrap()).collect();
    assert!(outputs.iter().all(|output| output.status.success()), "{outputs:?}");
    let compilers = outputs.iter().filter(|output| String::from_utf8_lossy(&output.stdout).contains("compiled: true"));
    assert_eq!((compilers.count(), entries(cache.path()).len()), (1, 1));
    assert!(without_nvrtc().status.success());
}

#[test]
fn a_truncated_entry_is_compiled_again_and_mended() {
    if !has_nvrtc() {
        return;
    }
    let folder = tempfile::tempdir().unwrap();
    let cache = Cache { folder: folder.path().into() };
    let whole = kernel().binary(Arch::HOPPER, Some(&cache)).unwrap();
    fs::File::options().write(true).open(&entries(folder.path())[0]).unwrap().set_len(100).unwrap();
    assert_eq!(kernel().binary(Arch::HOPPER, Some(&cache)).unwrap().cubin, whole.cubin);
    assert_eq!(kernel().warm(Arch::HOPPER, Some(&cache)), Ok(false));
}

#[test]
fn a_cache_that_cannot_be_written_still_gives_kernels_but_cannot_be_warmed() {
    if !has_nvrtc() {
        return;
    }
    // Nothing can be made below a file, even by root.
    let file = tempfile::NamedTempFile::new().unwrap();
    let cache = Cache { folder: file.path().join("cache") };
    assert!(kernel().binary(Arch::HOPPER, Some(&cache)).unwrap().cubin.starts_with(b"\x7fELF"));
    let error = kernel().warm(Arch::HOPPER, Some(&cache)).unwrap_err().to_string();
    assert!(error.contains("cannot write the kernel cache"), "{error}");
}

#[test]
fn after_a_start_from_an_empty_cache_a_new_token_count_compiles_nothing() {
    if !has_nvrtc() {
        return;
    }
    let folder = tempfile::tempdir().unwrap();
    let cache = Some(Cache { folder: folder.path().into() });
    let gemm = Problem::Gemm(GemmProblem::fp8(4, 384, 7168, WeightLayout::Plain));
    for problem in [gemm, Problem::Moe(schemes()[0])] {
        let kernel = catalog().candidates(&h100(), &problem).remove(0).kernel;
        let compiled = |tokens| {
            let sources = sources(chip(), &problem.with_tokens(tokens), &kernel).unwrap();
            sources.iter().filter(|source| source.warm(Arch::HOPPER, cache.as_ref()).unwrap()).count()
        };
        assert!(compiled(4) > 0);
        assert_eq!([1, 33, 100_000].map(compiled), [0; 3], "{kernel}");
    }
}

#[test]
fn another_macro_or_architecture_is_another_entry() {
    if !has_nvrtc() {
        return;
    }
    let folder = tempfile::tempdir().unwrap();
    let cache = Some(Cache { folder: folder.path().into() });
    let soft = kernel().define("SOFT_FP8", true);
    let calls = [(kernel(), Arch::HOPPER), (kernel(), Arch(80)), (soft, Arch::HOPPER), (kernel(), Arch::HOPPER)];
    assert_eq!(calls.map(|(source, arch)| source.warm(arch, cache.as_ref()).unwrap()), [true, true, true, false]);
}
