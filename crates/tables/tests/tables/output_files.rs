//! What a write may replace, and what it keeps of a file.

use std::fs;
use std::os::unix::fs::MetadataExt;

use tilehone_tables::{Content, OutputFile};

use crate::support::*;

const RESULTS: Content = Content::Results(&["kernel", "final_us"]);

#[test]
fn a_file_is_replaced_only_by_its_own_kind() {
    let folder = tempfile::tempdir().unwrap();
    let table = gemm_text(&[line(1, "wgmma_a", "9")]);
    let kinds = [
        (Content::Table, table.as_str()),
        (Content::ShapeList, "M,N,K\n1,2,3\n"),
        (Content::Page, "<!DOCTYPE html>\n<p>M,N,K"),
        (RESULTS, "M,N,K,kernel,final_us\n1,2,3,a,9\n"),
    ];
    for (content, new) in kinds {
        let others = kinds.iter().map(|&(other, old)| (old, other == content));
        for (old, is_replaced) in others.chain([("", true), ("\n", true), ("my notes\n", false), ("\0PNG", false)]) {
            let path = write(folder.path(), "out", old);
            let written = OutputFile::open(&path, content).and_then(|file| file.replace(new.as_bytes()));
            assert_eq!(written.is_ok(), is_replaced, "{content:?} onto {old:?}: {written:?}");
            assert_eq!(fs::read_to_string(&path).unwrap(), if is_replaced { new } else { old });
        }
    }
}

#[test]
fn what_appears_after_opening_is_not_replaced_either() {
    let folder = tempfile::tempdir().unwrap();
    let page = OutputFile::open(&folder.path().join("out"), Content::Page).unwrap();
    write(folder.path(), "out", GEMM_HEADER);
    assert!(page.replace(b"<svg/>").unwrap_err().to_string().contains("it holds a tuned table"));
}

#[test]
fn a_name_that_promises_another_format_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    let opens = |name: &str, content| OutputFile::open(&folder.path().join(name), content).is_ok();
    for name in ["x.png", "x.PDF", "x.csv", "x.html.gz"] {
        assert!(!opens(name, Content::Page), "{name}");
    }
    for name in ["x.xlsx", "x.json", "x.html", GEMM_FILE] {
        assert!(!opens(name, Content::ShapeList), "{name}");
    }
    assert!(["x", "tmp.Xk3q", "x.txt", "x.htm"].into_iter().all(|name| opens(name, Content::Page)));
    assert_eq!(names_in(folder.path()), [""; 0]);
}

#[test]
fn hard_links_stay_one_file_as_it_grows_changes_and_shrinks() {
    let folder = tempfile::tempdir().unwrap();
    let (path, link) = (write(folder.path(), "a.csv", "M,N,K\n1,2,3\n"), folder.path().join("b.csv"));
    fs::hard_link(&path, &link).unwrap();
    for new in ["M,N,K\n1,2,3\n4,5,6\n", "M,N,K\n0,0,0\n1,2,3\n4,5,6\n", "M,N,K\n7,8,9\n"] {
        OutputFile::open(&path, Content::ShapeList).unwrap().replace(new.as_bytes()).unwrap();
        assert_eq!((fs::read_to_string(&link).unwrap().as_str(), fs::metadata(&path).unwrap().nlink()), (new, 2));
    }
    assert_eq!(names_in(folder.path()), ["a.csv", "b.csv"]);
}

#[test]
fn extended_attributes_survive() {
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let path = write(folder.path(), "a.csv", "M,N,K\n");
    // A file system without attributes has none to lose.
    let expected = xattr::set(&path, "user.origin", b"bring-up").ok().map(|()| b"bring-up".to_vec());
    OutputFile::open(&path, Content::ShapeList).unwrap().replace(b"M,N,K\n1,2,3\n").unwrap();
    assert_eq!(xattr::get(&path, "user.origin").ok().flatten(), expected);
}

#[test]
fn appending_writes_the_header_once_and_ends_a_cut_line() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("new/results.csv");
    let append = |lines: &[u8]| OutputFile::open(&path, RESULTS).unwrap().append("kernel,final_us", lines).unwrap();
    append(b"a,1\nb,");
    append(b"c,3\n");
    assert_eq!(fs::read_to_string(&path).unwrap(), "kernel,final_us\na,1\nb,\nc,3\n");
}

#[test]
fn a_descriptor_is_added_to_and_never_replaced() {
    let folder = tempfile::tempdir().unwrap();
    let path = write(folder.path(), "log", "earlier\n");
    let log = fs::File::options().append(true).open(&path).unwrap();
    let name = format!("/dev/fd/{}", std::os::fd::AsRawFd::as_raw_fd(&log));
    let stream = OutputFile::open(name.as_ref(), RESULTS).unwrap();
    stream.append("kernel,final_us", b"a,1\n").unwrap();
    stream.append("kernel,final_us", b"b,2\n").unwrap();
    stream.replace(b"end\n").unwrap();
    assert_eq!(fs::read_to_string(&path).unwrap(), "earlier\nkernel,final_us\na,1\nb,2\nend\n");
}
