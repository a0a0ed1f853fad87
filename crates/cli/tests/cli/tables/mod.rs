//! `lookup`, `check`, `diff`, `merge` and `report`.

mod bases;
mod large;
mod outputs;
mod spreadsheets;

use std::fs;
use std::path::Path;
use std::process::{Command, Stdio};

use serde_json::{Value, json};
use tempfile::TempDir;
use tilehone_core::{GemmProblem, Kernel, Libtype, Problem, Target, WeightLayout};

use crate::support::{Ran, run, tilehone};

const FILE: &str = "a8w8_blockscale_tuned_gemm.csv";
const HEADER: &str = "gfx,cu_num,M,N,K,libtype,kernelId,splitK,us,kernelName,tflops,bw,errRatio";

/// A table of AMD rows for N=512 K=256, from each one's M, time and kernel.
fn amd(rows: &[(usize, &str, &str)]) -> String {
    let line = |(m, us, kernel): &(usize, &str, &str)| format!("gfx950,256,{m},512,256,ck,7,0,{us},{kernel},0,0,0.0\n");
    format!("{HEADER}\n{}", rows.iter().map(line).collect::<String>())
}

struct Folder(TempDir);

impl Folder {
    fn with(files: &[(&str, &str)]) -> Self {
        let folder = Self(tempfile::tempdir().unwrap());
        files.iter().for_each(|(name, text)| folder.write(name, text));
        folder
    }

    fn write(&self, name: &str, text: impl AsRef<[u8]>) {
        let path = self.0.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.0.path().join(name)).unwrap()
    }

    fn command(&self, line: &str) -> Command {
        let mut command = tilehone();
        command.current_dir(self.0.path()).args(line.split(' '));
        command
    }

    fn run(&self, line: &str) -> Ran {
        run(&mut self.command(line))
    }

    /// Runs a shell script, in which `$TILEHONE` is the binary and git has none of the caller's settings.
    fn shell(&self, script: &str) -> Ran {
        let mut shell = Command::new("sh");
        shell
            .current_dir(self.0.path())
            .args(["-ec", script])
            .env_clear()
            .env("PATH", std::env::var_os("PATH").unwrap());
        for name in ["GIT_AUTHOR_NAME", "GIT_AUTHOR_EMAIL", "GIT_COMMITTER_NAME", "GIT_COMMITTER_EMAIL"] {
            shell.env(name, "test");
        }
        run(shell.env("GIT_CONFIG_NOSYSTEM", "1").env("TILEHONE", env!("CARGO_BIN_EXE_tilehone")))
    }
}

fn cpu_kernel(libtype: Libtype) -> Kernel {
    let problem = Problem::Gemm(GemmProblem::fp8(64, 512, 256, WeightLayout::Plain));
    let candidates = tilehone_cpu::catalog().candidates(&Target { gfx: "x86_avx2".into(), cu_num: 3 }, &problem);
    candidates.into_iter().map(|candidate| candidate.kernel).find(|kernel| kernel.libtype == libtype).unwrap()
}

#[test]
fn lookup_names_the_step_and_follows_the_layers_and_disabled_libtypes() {
    let (fast, portable) = (cpu_kernel(Libtype::Avx2), cpu_kernel(Libtype::Portable));
    let row = |kernel: &Kernel, tag| format!("x86_avx2,3,64,512,256,{},0,1,9,{kernel},0,0,0,{tag}\n", kernel.libtype);
    let both = format!("{HEADER},_tag\n{}{}", row(&fast, ""), row(&portable, "fallback"));
    let folder = Folder::with(&[("both.csv", &both), ("own.csv", &format!("{HEADER},_tag\n{}", row(&portable, "")))]);
    let lookup = |flags: &str| {
        let mut command = folder.command(&format!("lookup --gfx x86_avx2 --cu-num 3 -K 256 {flags}"));
        command.env("TILEHONE_TABLES", "both.csv");
        command
    };
    let padded = run(&mut lookup("-M 40 -N 512")).exits(0).stdout;
    assert_eq!(padded, format!("M=40 N=512 K=256 on x86_avx2/3: padded, {fast} from the row for M=64 (both.csv:2)\n"));
    let disabled = run(lookup("-M 64 -N 512").env("TILEHONE_DISABLE", "avx2")).exits(0).stdout;
    assert!(disabled.contains(&format!("exact, {portable} from the fallback row")), "{disabled}");
    assert!(run(&mut lookup("-M 64 -N 512 --tables own.csv")).exits(0).stdout.contains("(own.csv:2)"));
    let missed = run(&mut lookup("-M 64 -N 520")).exits(1).stdout;
    assert!(
        missed.contains("default") && missed.contains("N is 512, not 520; the cost model chooses avx2_"),
        "{missed}"
    );

    let rows: Value = serde_json::from_str(&run(&mut lookup("-M 200 -N 512 --format json")).exits(1).stdout).unwrap();
    assert_eq!(json!([rows[0]["query_M"], rows[0]["M"], rows[0]["step"]]), json!([200, 64, "nearest"]));
    assert!(run(&mut lookup("-M 64")).exits(2).stderr.contains("also needs --n"));
}

#[test]
fn lookup_answers_a_file_in_order_and_flags_fill_absent_columns() {
    let queries = "K,N,M,want_M\n256,512,3,99\n256,512,17,99\n256,512,3,99\n";
    let folder =
        Folder::with(&[(FILE, &amd(&[(16, "5", "ck_a")])), ("q.csv", queries), ("bad.csv", "M,N,K\n1,2,3\n1,2,x\n")]);
    let lookup = |file| {
        folder.run(&format!("lookup --family a8w8_blockscale --tables . --gfx gfx950 --cu-num 256 --queries {file}"))
    };
    let hit = format!("gfx950,256,3,512,256,16,ck_a,ck,7,0,fine,{FILE}");
    let header = "gfx,cu_num,M,N,K,M,kernelName,libtype,kernelId,splitK,step,file";
    assert_eq!(
        lookup("q.csv").exits(1).stdout,
        format!("{header}\n{hit}\ngfx950,256,17,512,256,miss,miss,,,,miss,\n{hit}\n")
    );
    assert!(lookup("bad.csv").exits(2).stderr.contains("bad.csv:3: K is `x`"));
}

#[test]
fn check_speaks_like_a_compiler_and_to_github() {
    let folder = Folder::with(&[(&format!("t/{FILE}"), &amd(&[(16, "8.4", "ck_a"), (16, "7.9", "ck_b")]))]);
    let expected = format!(
        "error[duplicate-key]: two tunings for gfx950/256, M=16 N=512 K=256\n  --> t/{FILE}:3\n  ::: t/{FILE}:2\n\
         help: keep one; this row is faster (7.9 us against 8.4 us)\n"
    );
    assert!(folder.run("check t").exits(1).stdout.starts_with(&expected));
    assert!(folder.run(&format!("check t/{FILE}")).exits(1).stdout.starts_with(&expected));
    let annotation = format!("::error file=t/{FILE},line=3,title=duplicate-key::two tunings");
    assert!(folder.run("check ./t --format github").exits(1).stdout.starts_with(&annotation));
    assert!(folder.run("check .").exits(2).stderr.contains("no CSV file"));
    folder.run("check absent").exits(2);
    folder.write("any.txt", folder.read(&format!("t/{FILE}")));
    assert!(folder.run("check any.txt").exits(1).stdout.contains("any.txt:3"));
    folder.write("untuned.csv", "M,N,K\n");
    assert!(folder.run("check untuned.csv").exits(2).stderr.contains("shape list"));
}

#[test]
fn the_shipped_tables_pass_the_check() {
    let ran = run(tilehone().arg("check").arg(Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tables"))).exits(0);
    assert!(ran.stdout.contains("0 errors"));
}

#[test]
fn diff_gives_each_shapes_changes_with_speed_ups() {
    let old = amd(&[(1, "10", "ck_a"), (2, "5", "ck_a"), (8, "7", "ck_a")]);
    let new = amd(&[(8, "7.00", "ck_a"), (4, "6", "a|`b"), (1, "8", "ck_b")]);
    let folder = Folder::with(&[("old.csv", &old), ("new.csv", &new)]);
    let text = folder.run("diff old.csv new.csv").exits(0).stdout;
    assert!(text.starts_with("**1 added, 1 removed, 1 changed; the changed rows run 1.25x as fast"), "{text}");
    let rows = "| 1 | changed | 10.00 | 8.00 | 1.25x | `ck_a` to `ck_b` |\n| 2 | removed | 5.00 |  |  | `ck_a` |\n\
                | 4 | added |  | 6.00 |  | `a\\|'b` |\n";
    assert!(text.ends_with(rows), "{text}");
}

#[test]
fn merge_keeps_the_faster_row_unites_headers_and_leaves_its_inputs() {
    let first = amd(&[(1, "10", "ck_a"), (2, "5", "ck_a")]);
    let second = "M;N;K;cu_num;libtype;kernelName;us;_tag\n1;512;256;256;ck;ck_b;8,5;new\n2;512;256;256;ck;ck_b;-1;\n";
    let folder = Folder::with(&[("a.csv", &first), ("b.csv", second)]);
    assert!(folder.run("merge a.csv b.csv -o out/m.csv").exits(0).stderr.contains("b.csv:2 wins over a.csv:2"));
    let rows = "gfx950,256,2,512,256,ck,7,0,5,ck_a,0,0,0.0,\ngfx950,256,1,512,256,ck,0,0,8.5,ck_b,0,0,0,new\n";
    assert_eq!(folder.read("out/m.csv"), format!("{HEADER},_tag\n{rows}"));

    assert_eq!((folder.read("a.csv"), folder.read("b.csv")), (first.clone(), second.into()));
    folder.write("cut.csv", format!("{HEADER}\ngfx950,256,1,512,256,ck,7,0,1"));
    assert!(folder.run("merge a.csv cut.csv -o m.csv").exits(0).stderr.contains("cut.csv:2: the row has 9 cells"));
    assert_eq!(folder.read("m.csv"), first);
    folder.write("b.csv", first + "gfx950,256,x\n");
    assert!(folder.run("merge a.csv b.csv -o lost.csv").exits(2).stderr.contains("b.csv:4: M is `x`"));
}

#[test]
fn merge_joins_shape_lists() {
    let folder = Folder::with(&[("a.csv", "M,N,K\n1,2,3"), ("b.csv", "K,N,M\n3,2,1\n3,2,4\n")]);
    folder.run("merge a.csv b.csv -o all.csv").exits(0);
    assert_eq!(folder.read("all.csv"), "M,N,K\n1,2,3\n4,2,3\n");
}

#[test]
fn a_report_overlays_tables_needs_no_network_and_keeps_text_as_text() {
    let markup = "</title><script>alert(1)</script>&";
    let other_shape = amd(&[(1, "4", "ck_c")]).replace(",512,", ",640,");
    let folder = Folder::with(&[
        ("a.csv", &amd(&[(1, "9", markup), (64, "12", "ck_a")])),
        ("<b>.csv", &amd(&[(1, "8", "ck_b")])),
        ("c.csv", &other_shape),
    ]);
    folder.run("report a.csv <b>.csv c.csv -o r.html").exits(0);
    let page = folder.read("r.html");
    assert_eq!((page.matches("<svg").count(), page.matches("<polyline").count()), (2, 6));
    assert!(
        page.contains("&lt;/title&gt;&lt;script&gt;alert(1)&lt;/script&gt;&amp;") && page.contains("&lt;b&gt;.csv")
    );
    assert!(["<script", "<b>", "src=", "href=\"http", "url("].iter().all(|markup| !page.contains(markup)));

    assert!(folder.run("report a.csv c.csv -o r.svg").exits(2).stderr.contains("a8w8_blockscale N=640 K=256"));
    // 1 x 640 x 256 moves 165,376 bytes, which take 2 us at this bandwidth.
    folder.run("report a.csv c.csv -o r.svg --shape N=640 --limit-gbps 82.688 --limit-tflops 1000").exits(0);
    assert!(
        folder.read("r.svg").starts_with("<svg") && folder.read("r.svg").contains("M=1: 4.00 us, 50% of the limit")
    );
}

#[test]
fn a_closed_pipe_changes_neither_the_status_nor_stderr() {
    let folder = Folder::with(&[(FILE, &amd(&[(1, "-1", "ck_a")]))]);
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    assert_eq!(run(folder.command("check .").stdout(Stdio::from(writer))).exits(1).stderr, "");
}
