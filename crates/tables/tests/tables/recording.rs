//! `TILEHONE_RECORD`.

use std::fs;
use std::path::Path;

use proptest::prelude::*;
use tilehone_core::{GemmProblem, Problem, WeightLayout};
use tilehone_tables::{Recorder, Tables, shapes};

use crate::support::*;

const LIST: &str = "a8w8_blockscale_untuned_gemm.csv";

fn record(recorder: &Recorder, m: usize) {
    recorder.record(&Tables::default(), &h100(), &gemm(m)).unwrap();
}

fn recorded(folder: &Path) -> Vec<usize> {
    let sheet = tilehone_tables::Sheet::read(&folder.join(LIST)).unwrap();
    shapes::parse(&sheet, false).unwrap().iter().map(|shape| shape.key.tokens()).collect()
}

#[test]
fn neighbouring_token_counts_are_recorded_as_the_one_row_that_serves_them() {
    let folder = tempfile::tempdir().unwrap();
    let recorder = Recorder::new(folder.path());
    [37, 38, 0, 64, 3, 9000, 100_000].into_iter().for_each(|m| record(&recorder, m));
    assert_eq!(recorded(folder.path()), [64, 4, 8192]);
}

#[test]
fn a_list_may_be_edited_replaced_or_deleted_while_it_is_recorded_to() {
    let folder = tempfile::tempdir().unwrap();
    let (recorder, path) = (Recorder::new(folder.path()), folder.path().join(LIST));
    let utf16 = |text: &str| text.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<u8>>();
    let forms = [
        (b"k;n;m\r\n256;512;1".to_vec(), b"k;n;m\r\n256;512;1\r\n256;512;2\r\n256;512;4\r\n".to_vec()),
        (b"".to_vec(), b"M,N,K\n1,512,256\n2,512,256\n4,512,256\n".to_vec()),
        (b"N,M,K".to_vec(), b"N,M,K\n512,1,256\n512,2,256\n512,4,256\n".to_vec()),
        (b"M,N,K\nbad\n2,512,256\n".to_vec(), b"M,N,K\nbad\n2,512,256\n1,512,256\n4,512,256\n".to_vec()),
        (utf16("\u{feff}M,N,K\n"), utf16("\u{feff}M,N,K\n1,512,256\n2,512,256\n4,512,256\n")),
    ];
    for (before, after) in forms {
        fs::write(&path, before).unwrap();
        [1, 2, 1, 4, 2, 4].into_iter().for_each(|m| record(&recorder, m));
        assert_eq!(fs::read(&path).unwrap(), after);
    }
    fs::remove_file(&path).unwrap();
    record(&recorder, 2);
    assert_eq!(recorded(folder.path()), [2]);

    fs::write(&path, GEMM_HEADER).unwrap();
    let error = recorder.record(&Tables::default(), &h100(), &gemm(1)).unwrap_err();
    assert!(error.to_string().contains("it holds a tuned table"), "{error}");
}

/// An edit far above the end goes unseen, which shows that those rows are not read again.
#[test]
fn a_call_reads_only_what_was_added_since_the_last() {
    let folder = tempfile::tempdir().unwrap();
    let rows: String = (1..=100).map(|n| format!("1,{n},256\n")).collect();
    let path = write(folder.path(), LIST, format!("M,N,K\n{rows}"));
    let recorder = Recorder::new(folder.path());
    record(&recorder, 1);
    let edited = fs::read_to_string(&path).unwrap().replace("M,N,K", "a,b,c");
    fs::write(&path, &edited).unwrap();
    record(&recorder, 2);
    assert_eq!(fs::read_to_string(&path).unwrap(), edited + "2,512,256\n");
}

#[test]
fn recorders_side_by_side_write_each_shape_once() {
    let folder = tempfile::tempdir().unwrap();
    let recorders = [(); 2].map(|()| Recorder::new(folder.path()));
    std::thread::scope(|scope| {
        for recorder in recorders.iter().chain(&recorders) {
            scope.spawn(move || {
                for n in 1..=50 {
                    let problem = Problem::Gemm(GemmProblem::fp8(1, n, 256, WeightLayout::Plain));
                    recorder.record(&Tables::default(), &h100(), &problem).unwrap();
                }
            });
        }
    });
    assert_eq!((recorded(folder.path()).len(), names_in(folder.path())), (50, vec![LIST.to_owned()]));
}

proptest! {
    #![proptest_config(seeded(64))]

    #[test]
    fn tuning_what_was_recorded_serves_every_call(
        tuned in proptest::collection::btree_set(1..40_000_usize, 0..3),
        calls in proptest::collection::vec(prop_oneof![1..100_usize, 1..70_000_usize], 1..6),
    ) {
        let with_rows = |counts: &[usize]| tables(&counts.iter().map(|&m| line(m, "wgmma_a", "9")).collect::<Vec<_>>());
        let is_tuned = |tables: &Tables, m: usize| tables.lookup(&h100(), &gemm(m), |_| true).step.is_tuned();
        let (folder, tuned) = (tempfile::tempdir().unwrap(), Vec::from_iter(tuned));
        write(folder.path(), LIST, "M,N,K\n");
        let (before, recorder) = (with_rows(&tuned), Recorder::new(folder.path()));
        for &m in calls.iter().filter(|&&m| !is_tuned(&before, m)) {
            recorder.record(&before, &h100(), &gemm(m)).unwrap();
        }
        let after = with_rows(&[tuned, recorded(folder.path())].concat());
        prop_assert!(calls.iter().all(|&m| is_tuned(&after, m)));
    }
}
