//! Plots of tuned rows: time and share of the hardware's limit against the token count, for each shape.

mod limit;
mod page;
mod plot;
mod series;

pub use self::limit::Limit;
pub use self::series::Report;

impl Report {
    /// A page with every plot, which needs no network and runs no script.
    pub fn html(&self) -> String {
        page::Page(self).to_string()
    }

    /// An image with every plot, each under the last.
    pub fn svg(&self) -> String {
        format!("{}\n", plot::Stack(self))
    }
}
