//! `tilehone diff`.

use std::path::PathBuf;

use clap::Args;
use serde_json::{Value, json};
use tilehone_core::Result;
use tilehone_tables::escape::markdown_code as code;
use tilehone_tables::{Change, Side, Source, Tally, diff_sources};

use crate::Answer;
use crate::output::{self, Format, Rows, counted};

#[derive(Args)]
pub struct Diff {
    /// The table, or folder of tables, before: a path, or REV:PATH for one at a git revision
    old: PathBuf,
    /// The same after
    new: PathBuf,
    /// `table` is Markdown, for a pull request
    #[arg(long, value_enum, default_value_t)]
    format: Format,
}

impl Diff {
    pub fn run(self) -> Result<Answer> {
        let changes = diff_sources(&Source::named(&self.old)?, &Source::named(&self.new)?)?;
        match self.format {
            Format::Table => output::text(markdown(&changes))?,
            Format::Csv => rows(&changes).print(Format::Csv)?,
            Format::Json => {
                let (Tally { added, removed, changed, speedup }, rows) =
                    (Tally::of(&changes), rows(&changes).objects());
                output::json(
                    &json!({ "added": added, "removed": removed, "changed": changed, "speedup": speedup, "rows": rows }),
                )?;
            }
        }
        Ok(Answer::Yes)
    }
}

fn rows(changes: &[Change]) -> Rows {
    let columns = "change family gfx cu_num shape tokens fallback old_us new_us speedup old_kernel new_kernel";
    let mut rows = Rows::new(columns.split(' '));
    for change @ Change { target, key, fallback, old, new } in changes {
        let both = |cell: fn(&Side) -> Value| [old, new].map(|side| side.as_ref().map_or(Value::Null, cell));
        let mut cells =
            vec![json!(change.kind().name()), json!(key.family().name()), json!(target.gfx), json!(target.cu_num)];
        cells.extend([json!(key.describe_shape()), json!(key.tokens()), json!(fallback)]);
        cells.extend(both(|side| json!(side.us)));
        cells.push(json!(change.speedup().map(|speedup| (speedup * 1e4).round() / 1e4)));
        cells.extend(both(|side| json!(side.kernel)));
        rows.push(cells);
    }
    rows
}

fn tally(changes: &[Change]) -> String {
    let Tally { added, removed, changed, speedup } = Tally::of(changes);
    let speedup = speedup.map(|speedup| format!("; the changed rows run {speedup:.2}x as fast (geometric mean)"));
    format!("{added} added, {removed} removed, {changed} changed{}", speedup.unwrap_or_default())
}

fn markdown(changes: &[Change]) -> String {
    let shapes: Vec<&[Change]> = changes.chunk_by(Change::same_shape).collect();
    let mut text = format!("**{}**, in {}.\n", tally(changes), counted(shapes.len(), "shape"));
    for shape in shapes {
        let Change { target, key, .. } = &shape[0];
        let (family, column) = (key.family(), key.family().token_column().unwrap_or_default());
        text += &format!(
            "\n### {} {} on {target}\n\n{}.\n\n",
            family.short_name(),
            code(&key.describe_shape()),
            tally(shape)
        );
        text += &format!("| {column} | Change | Old us | New us | Speed-up | Kernel |\n|--:|---|--:|--:|--:|---|\n");
        for change @ Change { key, old, new, .. } in shape {
            let [old_us, new_us] =
                [old, new].map(|side| side.as_ref().and_then(|side| side.us).map(|us| format!("{us:.2}")));
            let mut kernels: Vec<String> = [old, new].into_iter().flatten().map(|side| code(&side.kernel)).collect();
            kernels.dedup();
            let cells = [
                family.token_column().map(|_| key.tokens().to_string()),
                Some(format!("{}{}", change.kind().name(), if change.fallback { " (fallback)" } else { "" })),
                old_us,
                new_us,
                change.speedup().map(|speedup| format!("{speedup:.2}x")),
                Some(kernels.join(" to ")),
            ];
            text += &format!("| {} |\n", cells.map(Option::unwrap_or_default).join(" | "));
        }
    }
    text
}
