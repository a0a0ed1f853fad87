//! `tilehone check`.

use std::path::{Path, PathBuf};

use clap::{Args, ValueEnum};
use serde_json::json;
use tilehone_core::{Error, Result};
use tilehone_tables::check::{self, Checked, Finding, Rule, Severity, Tree};
use tilehone_tables::text::printable;

use super::{counted, git};
use crate::Answer;
use crate::output::{self, Rows};

#[derive(Args)]
pub struct Check {
    /// A folder of tables, with its `model_configs/`; or one table
    #[arg(value_name = "DIR")]
    folder: PathBuf,
    /// Count only the findings that this folder, or DIR at this git revision, does not have
    #[arg(long, value_name = "DIR_OR_GIT_REV")]
    base: Option<PathBuf>,
    /// Also refuse any row of the base that was changed, removed or moved
    #[arg(long, requires = "base")]
    additive: bool,
    /// How findings are printed
    #[arg(long, value_enum, default_value_t)]
    format: Format,
}

#[derive(Debug, Clone, Copy, Default, ValueEnum)]
enum Format {
    /// Messages like a compiler's
    #[default]
    #[value(alias = "text")]
    Table,
    /// Comma-separated, under a header
    Csv,
    /// `{"findings": [{"rule", "severity", "file", "line", "message"}]}`
    Json,
    /// Annotations for GitHub Actions
    Github,
}

impl Check {
    pub fn run(self) -> Result<Answer> {
        let catalogs = tilehone::catalogs();
        let tree = Tree::read(&self.folder)?;
        if !tree.has_csv() && self.base.is_none() {
            return Err(Error::Input(format!("{}: there is no CSV file to check", self.folder.display())));
        }
        let mut checked = check::check(&tree, &catalogs)?;
        let mut old = None;
        if let Some(base) = &self.base {
            let base = if base.exists() { tree.read_base(base)? } else { git::read_base(&tree, base)? };
            let all = checked.findings.len();
            let base_findings = check::check(&base, &catalogs)?.findings;
            checked.findings = check::added_findings(&tree, checked.findings, &base, &base_findings);
            old = Some(all - checked.findings.len());
            if self.additive {
                checked.findings.extend(check::non_additions(&tree, &base));
                checked.findings.sort_by(|a, b| (&a.file, a.line).cmp(&(&b.file, b.line)));
            }
        }
        self.print(tree.root(), &checked, old)?;
        Ok(checked.findings.iter().all(|finding| finding.severity != Severity::Error).into())
    }

    fn print(&self, root: &Path, checked: &Checked, old: Option<usize>) -> Result<()> {
        // Errors come last, where a long list of warnings cannot push them off the screen.
        let mut by_severity: Vec<&Finding> = checked.findings.iter().collect();
        by_severity.sort_by_key(|finding| finding.severity == Severity::Error);
        match self.format {
            Format::Table => {
                let messages: String = by_severity.into_iter().map(|finding| message(root, finding)).collect();
                output::text(messages + &summary(checked, old))
            }
            Format::Github => {
                let annotations: String = by_severity.into_iter().map(|finding| annotation(root, finding)).collect();
                output::text(annotations + &summary(checked, old))
            }
            Format::Csv => rows(checked).print(output::Format::Csv),
            Format::Json => output::json(&json!({ "findings": rows(checked).objects() })),
        }
    }
}

fn rows(checked: &Checked) -> Rows {
    let mut rows = Rows::new(["rule", "severity", "file", "line", "message"]);
    for finding @ Finding { rule, severity, file, line, .. } in &checked.findings {
        rows.push([
            json!(rule.name()),
            json!(severity.to_string()),
            json!(file),
            json!(line),
            json!(finding.full_message()),
        ]);
    }
    rows
}

fn message(root: &Path, finding: &Finding) -> String {
    let place = |file: &str, line: usize| printable(&format!("{}:{line}", root.join(file).display()));
    let Finding { rule, severity, file, line, message, other, help } = finding;
    let other = other.as_ref().map(|(file, line)| format!("  ::: {}\n", place(file, *line))).unwrap_or_default();
    let help = help.as_ref().map(|help| format!("help: {help}\n")).unwrap_or_default();
    format!("{severity}[{rule}]: {}\n  --> {}\n{other}{help}\n", printable(message), place(file, *line))
}

fn annotation(root: &Path, finding: &Finding) -> String {
    let data = |text: &str| text.replace('%', "%25").replace('\r', "%0D").replace('\n', "%0A");
    let path = root.join(&finding.file);
    let here = std::env::current_dir().unwrap_or_default();
    let path = path.strip_prefix(".").or_else(|_| path.strip_prefix(here)).unwrap_or(&path);
    let file = data(&path.to_string_lossy()).replace(':', "%3A").replace(',', "%2C");
    let Finding { rule, severity, line, .. } = finding;
    format!("::{severity} file={file},line={line},title={rule}::{}\n", data(&finding.full_message()))
}

fn summary(checked: &Checked, old: Option<usize>) -> String {
    let count = |keep: &dyn Fn(&Finding) -> bool| checked.findings.iter().filter(|finding| keep(finding)).count();
    let mut text = String::new();
    for &rule in Rule::ALL {
        if let found @ 1.. = count(&|finding| finding.rule == rule) {
            text += &format!("{found:>6} {:<7} {rule}\n", rule.severity().to_string());
        }
    }
    let [errors, warnings] = [Severity::Error, Severity::Warning].map(|severity| {
        let new = if old.is_some() { "new " } else { "" };
        counted(count(&|finding| finding.severity == severity), &format!("{new}{severity}"))
    });
    let old = old.filter(|&old| old > 0).map(|old| format!("; {old} more in the base too")).unwrap_or_default();
    format!(
        "{text}{errors}, {warnings} in {} of {}{old}\n",
        counted(checked.rows, "row"),
        counted(checked.files, "table")
    )
}
