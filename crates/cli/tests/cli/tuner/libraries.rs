//! Which of NVIDIA's libraries are used, among stand-ins that only report a version.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use super::{Desk, parse, run, says};

/// Compiles C `source` to the library at `path`. Rust links with the same compiler, so it is there.
fn build(path: &Path, source: &str) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    let file = path.with_extension("c");
    fs::write(&file, source).unwrap();
    assert!(Command::new("cc").args(["-shared", "-fPIC", "-o"]).args([path, &file]).status().unwrap().success());
}

/// Puts a release of NVRTC into the toolkit in `root`.
fn build_nvrtc(root: &Path, major: u32, minor: u32) -> PathBuf {
    let path = root.join(format!("toolkit/lib64/libnvrtc.so.{major}"));
    build(&path, &format!("int nvrtcVersion(int* a, int* b) {{ *a = {major}; *b = {minor}; return 0; }}"));
    path
}

/// What `doctor` says of `subject`, with a toolkit in `root/toolkit` and the loader's path at `root/loader`.
fn diagnosis(root: &Path, subject: &str) -> String {
    let mut doctor = Desk::new().command("", "doctor --device cpu --format csv");
    doctor.env_clear().env("CUDA_HOME", root.join("toolkit")).env("LD_LIBRARY_PATH", root.join("loader"));
    let rows = parse(&run(doctor.current_dir(root).env("HOME", root)).exits(0).stdout);
    rows.iter().find(|row| row["subject"] == subject).unwrap()["detail"].clone()
}

#[test]
fn the_cublaslt_that_is_named_is_the_one_that_is_called() {
    let root = tempfile::tempdir().unwrap();
    let cublaslt = |path: &str, version: usize| {
        build(&root.path().join(path), &format!("unsigned long cublasLtGetVersion(void) {{ return {version}; }}"));
    };
    cublaslt("loader/libcublasLt.so", 139_999);
    cublaslt("toolkit/lib64/libcublasLt.so.13", 130_101);
    let found = diagnosis(root.path(), "cuBLASLt");
    // A copy that pip installed for the whole system comes before a toolkit's.
    assert!(found.starts_with("130101, ") || found.contains("-packages/nvidia"), "{found}");
}

#[test]
fn nvrtc_is_one_whose_kernels_the_driver_can_load() {
    let root = tempfile::tempdir().unwrap();
    for (major, minor) in [(13, 0), (12, 9)] {
        build_nvrtc(root.path(), major, minor);
    }
    for (driver, wanted) in [(12_080, "libnvrtc.so.12"), (13_000, "libnvrtc.so.13")] {
        let source = format!(
            "int cuDriverGetVersion(int* version) {{ *version = {driver}; return 0; }} int cuInit(int _) {{ return 100; }}"
        );
        for name in ["libcuda.so", "libcuda.so.1"] {
            build(&root.path().join("loader").join(name), &source);
        }
        says(&diagnosis(root.path(), "NVRTC"), wanted);
    }
}

#[test]
fn doctor_says_that_another_nvrtc_has_not_passed_the_gpu_tests() {
    for (major, minor, tested) in [(13, 0, true), (13, 5, false), (12, 9, false)] {
        let root = tempfile::tempdir().unwrap();
        let mut doctor = Desk::new().command("", "doctor --device cpu --format csv");
        doctor.current_dir(root.path()).env("TILEHONE_NVRTC", build_nvrtc(root.path(), major, minor));
        let rows = parse(&run(&mut doctor).exits(0).stdout);
        let found = &rows.iter().find(|row| row["subject"] == "NVRTC").unwrap()["detail"];
        assert!(found.starts_with(&format!("{major}.{minor}, ")), "{found}");
        assert_eq!(found.contains("has not passed the GPU tests"), !tested, "{found}");
    }
}
