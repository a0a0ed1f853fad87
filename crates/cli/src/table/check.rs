//! `tilehone check`.

use std::path::{Path, PathBuf};

use clap::{Args, ValueEnum};
use serde_json::json;
use tilehone_core::Result;
use tilehone_tables::check::{self, Checked, Finding, Rule, Severity, Tree};
use tilehone_tables::escape::printable;

use crate::Answer;
use crate::output::{self, Rows, counted};

#[derive(Args)]
pub struct Check {
    /// A folder of tables, with its `model_configs/`; or one table
    #[arg(value_name = "DIR")]
    folder: PathBuf,
    /// Count only the findings that this base does not have: a folder, DIR at a git revision, or REV:PATH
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
        let (catalogs, tree) = (tilehone::catalogs(), Tree::read(&self.folder)?);
        let checked = match &self.base {
            Some(base) => check::check_against(&tree, &tree.read_base(base)?, &catalogs, self.additive)?,
            None => check::check(&tree, &catalogs)?,
        };
        self.print(tree.root(), &checked)?;
        Ok(checked.passes().into())
    }

    fn print(&self, root: &Path, checked: &Checked) -> Result<()> {
        // Errors come last, where a long list of warnings cannot push them off the screen.
        let mut by_severity: Vec<&Finding> = checked.findings.iter().collect();
        by_severity.sort_by_key(|finding| finding.severity == Severity::Error);
        match self.format {
            Format::Table => {
                let messages: String = by_severity.into_iter().map(|finding| message(root, finding)).collect();
                output::text(messages + &summary(checked))
            }
            Format::Github => {
                let annotations: String =
                    by_severity.into_iter().map(|finding| annotations(root, finding, self.base.is_some())).collect();
                output::text(annotations + &summary(checked))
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
    let help = help.as_ref().map(|help| format!("help: {}\n", printable(help))).unwrap_or_default();
    format!("{severity}[{rule}]: {}\n  --> {}\n{other}{help}\n", printable(message), place(file, *line))
}

fn annotations(root: &Path, finding: &Finding, has_base: bool) -> String {
    let data = |text: &str| printable(&text.replace('%', "%25").replace('\r', "%0D").replace('\n', "%0A"));
    let annotation = |level: &str, finding: &Finding| {
        let path = root.join(&finding.file);
        let here = std::env::current_dir().unwrap_or_default();
        let path = path.strip_prefix(".").or_else(|_| path.strip_prefix(here)).unwrap_or(&path);
        let file = data(&path.to_string_lossy()).replace(':', "%3A").replace(',', "%2C");
        let Finding { rule, line, .. } = finding;
        format!("::{level} file={file},line={line},title={rule}::{}\n", data(&finding.full_message()))
    };
    let mut text = annotation(&finding.severity.to_string(), finding);
    // Without a base nobody can say which of the two rows the pull request added, so both are marked.
    if let Some((file, line)) = finding.other.clone().filter(|_| finding.rule == Rule::DuplicateKey && !has_base) {
        let other = Some((finding.file.clone(), finding.line));
        text += &annotation("notice", &Finding { file, line, other, help: None, ..finding.clone() });
    }
    text
}

fn summary(checked: &Checked) -> String {
    let old = checked.in_base;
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
