//! Saving rows.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};

use tilehone_core::Problem;
use tilehone_tables::check::{Tree, check};
use tilehone_tables::{Family, Measurement, Tables, Writer};

use crate::support::*;

fn save(path: &Path, sort: bool, rows: &[Measurement]) {
    Writer::new(path, Family::of(&rows[0].problem), sort).unwrap().save(rows, &Registry).unwrap();
}

fn tokens(path: &Path) -> Vec<usize> {
    Tables::read(&[path]).unwrap().rows().map(|row| row.problem.tokens()).collect()
}

#[test]
fn new_tables_have_aiters_columns_and_pass_the_check() {
    let folder = tempfile::tempdir().unwrap();
    let [gemm_path, moe_path] = [GEMM_FILE, "model_configs/x_tuned_fmoe.csv"].map(|name| folder.path().join(name));
    save(&gemm_path, false, &[measured(gemm(64), "wgmma_b", 8.00004), measured(gemm(64), "mma_a", 10.0)]);
    save(&moe_path, false, &[measured(Problem::Moe(moe(1, 257, 9)), "wgmma_up+wgmma_down", 25.0)]);

    let lines = ["wgmma,158556145,1,8.0,wgmma_b,2.1,125.0,0.0,", "mma,241108938,1,10.0,mma_a,1.68,100.0,0.0,fallback"];
    assert_eq!(
        fs::read_to_string(gemm_path).unwrap(),
        gemm_text(&lines.map(|end| format!("sm90_h100,132,64,512,256,{end}")))
    );
    let results = "16,1,15.0,wgmma_up,0.0%,10.0,wgmma_down,0.0%,25.0,0,0,0,3.96,40.0,";
    let moe_line = format!("sm90_h100,132,1,7168,256,257,9,{FP8_CELLS},{results}");
    assert_eq!(fs::read_to_string(moe_path).unwrap().lines().nth(1), Some(moe_line.as_str()));
    assert_eq!(check(&Tree::read(folder.path()).unwrap(), &[&Registry]).unwrap().findings, []);
}

#[test]
fn other_lines_stay_byte_for_byte() {
    let folder = tempfile::tempdir().unwrap();
    let head = "\u{feff}us,gfx,cu_num,M,N,K,kernelName,note\r\n\r\nnot a row\r\n1.50, gfx950 ,256,64,512,256,ck_x,\"a, b\"\r\n";
    let last = "3,sm90_h100,132,8,512,256,wgmma_a,";
    let path = write(folder.path(), GEMM_FILE, format!("{head}9,sm90_h100,132,64,512,256,wgmma_a,mine\r\n{last}"));
    save(&path, false, &[measured(gemm(128), "wgmma_a", 7.0), measured(gemm(64), "wgmma_b", 6.0)]);
    let (replaced, added) = ("6.0,sm90_h100,132,64,512,256,wgmma_b,mine", "7.0,sm90_h100,132,128,512,256,wgmma_a,");
    assert_eq!(fs::read_to_string(path).unwrap(), format!("{head}{replaced}\r\n{last}\r\n{added}\r\n"));
}

#[test]
fn a_table_gains_a_tag_column_only_for_a_fallback_row() {
    let folder = tempfile::tempdir().unwrap();
    let header = GEMM_HEADER.strip_suffix(",_tag").unwrap();
    let amd = "gfx950,256,1,512,256,ck,7,0,5.0,ck_kernel,0,0,0.0";
    let path = write(folder.path(), GEMM_FILE, format!("{header}\n{amd}\n"));
    save(&path, false, &[measured(gemm(1), "wgmma_a", 7.0)]);
    let before = fs::read_to_string(&path).unwrap();
    assert!(before.starts_with(&format!("{header}\n{amd}\n")));

    save(&path, false, &[measured(gemm(1), "mma_a", 9.0)]);
    assert!(fs::read_to_string(&path).unwrap().starts_with(&before.replace(header, GEMM_HEADER)));
    assert_eq!(Tables::read(&[&path]).unwrap().rows().map(|row| row.fallback).collect::<Vec<_>>(), [false, true]);
    assert_eq!(check(&Tree::read(folder.path()).unwrap(), &[&Registry]).unwrap().findings, []);
}

#[test]
fn sorting_places_new_rows_and_moves_no_old_one() {
    let folder = tempfile::tempdir().unwrap();
    let path = write(folder.path(), GEMM_FILE, gemm_text(&[4, 64, 32].map(|m| line(m, "wgmma_a", "9"))));
    save(&path, true, &[16, 1, 8, 128].map(|m| measured(gemm(m), "wgmma_a", 9.0)));
    assert_eq!(tokens(&path), [1, 4, 8, 16, 64, 32, 128]);
}

#[test]
fn writers_side_by_side_lose_no_row_and_readers_see_no_half() {
    let folder = tempfile::tempdir().unwrap();
    let (path, done) = (&folder.path().join(GEMM_FILE), &AtomicBool::new(false));
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while !done.load(Ordering::Relaxed) {
                if let Ok(text) = fs::read_to_string(path) {
                    assert!(text.ends_with(",0.0,\n"), "{text}");
                }
                std::thread::sleep(std::time::Duration::from_millis(1));
            }
        });
        let write =
            |first| (first..=48).step_by(8).for_each(|m| save(path, true, &[measured(gemm(m), "wgmma_a", 9.0)]));
        let writers: Vec<_> = (1..=8).map(|first| scope.spawn(move || write(first))).collect();
        let outcomes: Vec<_> = writers.into_iter().map(|writer| writer.join().is_ok()).collect();
        done.store(true, Ordering::Relaxed);
        assert_eq!(outcomes, [true; 8]);
    });
    assert_eq!(tokens(path), (1..=48).collect::<Vec<_>>());
    assert_eq!(names_in(folder.path()), [GEMM_FILE]);
}

#[test]
fn the_draft_of_a_killed_writer_is_not_read_and_the_next_save_removes_it() {
    let folder = tempfile::tempdir().unwrap();
    write(folder.path(), &format!(".{GEMM_FILE}.aB3xYz.tilehone-draft"), gemm_text(&[line(1, "wgmma_a", "9")]));
    assert_eq!(tokens(folder.path()), [0; 0]);
    save(&folder.path().join(GEMM_FILE), false, &[measured(gemm(2), "wgmma_a", 9.0)]);
    assert_eq!(names_in(folder.path()), [GEMM_FILE]);
}

#[test]
fn links_and_permissions_survive() {
    let folder = tempfile::tempdir().unwrap();
    let (real, link) = (write(folder.path(), "real.csv", ""), folder.path().join(GEMM_FILE));
    fs::set_permissions(&real, fs::Permissions::from_mode(0o664)).unwrap();
    symlink("real.csv", &link).unwrap();
    save(&link, false, &[measured(gemm(2), "wgmma_a", 9.0)]);
    assert!(link.is_symlink());
    assert_eq!((tokens(&real), fs::metadata(&real).unwrap().permissions().mode() & 0o777), (vec![2], 0o664));
}

#[test]
fn a_file_that_cannot_take_the_rows_is_refused_before_any_tuning() {
    let folder = tempfile::tempdir().unwrap();
    let cases = [
        (folder.path().join("x_tuned_fmoe.csv"), "its name makes it a table of tuned_fmoe"),
        (write(folder.path(), "shapes.csv", "M,N,K\n1,2,3\n"), "it holds a shape list, not a tuned table"),
        (write(folder.path(), "old.csv", "cu_num,M,N,K,us,kernelName\n"), "no gfx column"),
        ("/dev/null".into(), "not a regular file"),
        (folder.path().to_owned(), "not a regular file"),
    ];
    for (path, expected) in cases {
        let error = Writer::new(&path, Family::Blockscale, false).unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
    }
    assert_eq!(names_in(folder.path()), ["old.csv", "shapes.csv"]);
}

#[test]
fn one_unfit_row_saves_none() {
    let folder = tempfile::tempdir().unwrap();
    let writer = Writer::new(&folder.path().join(GEMM_FILE), Family::Blockscale, false).unwrap();
    for unfit in [measured(gemm(2), "wgmma_a", f64::NAN), measured(gemm(2), "wgmma_gone", 1.0)] {
        assert!(writer.save(&[measured(gemm(1), "wgmma_a", 1.0), unfit], &Registry).is_err());
    }
    assert_eq!(names_in(folder.path()), [""; 0]);
}
