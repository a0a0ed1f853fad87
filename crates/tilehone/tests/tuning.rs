//! Tuning through the library, on the CPU.

use std::fs;

use tilehone::*;

fn on_cpu() -> TuneOptions {
    let mut options = TuneOptions::default();
    options.place = Some(Place::Host);
    options
}

#[test]
fn a_tuned_shape_is_served_by_its_row_and_is_not_tuned_twice() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let (list, table) = (folder.path().join("shapes.csv"), folder.path().join("a8w8_blockscale_tuned_gemm.csv"));
    fs::write(&list, "M,N,K\n2,128,128\n").unwrap();
    let summary = tune(&[&list], &table, &on_cpu())?;
    assert_eq!((summary.saved, summary.failures.len(), summary.tables), (1, 0, vec![table.clone()]));

    let device = Device::new(Place::Host, Tables::read(&[&table])?.into())?;
    let problem = GemmProblem { m: 2, n: 128, k: 128, layout: WeightLayout::Plain };
    assert_eq!(device.plan_gemm(&GemmSpec::tuned(problem))?.choice().step, Step::Exact);
    let again = tune(&[&list], &table, &on_cpu())?;
    assert_eq!((again.saved, again.present), (0, 1));
    Ok(())
}

#[test]
fn a_table_that_cannot_be_written_is_refused_before_a_device_is_opened() {
    let folder = tempfile::tempdir().unwrap();
    let list = folder.path().join("shapes.csv");
    fs::write(&list, "M,N,K\n2,128,128\n").unwrap();
    let mut options = on_cpu();
    options.place = Some(Place::Cuda(99));
    for table in [list.clone(), list.join("table.csv")] {
        let error = tune(&[&list], &table, &options).unwrap_err();
        assert!(matches!(&error, Error::Input(text) if text.contains("shapes.csv")), "{error}");
    }
    assert_eq!(fs::read_to_string(&list).unwrap(), "M,N,K\n2,128,128\n");
}
