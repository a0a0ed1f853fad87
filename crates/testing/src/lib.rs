//! The attribute for tests that read outside data, which lies in `TILEHONE_SHARED` or else in `../shared`.

use proc_macro::{Delimiter, Group, TokenStream, TokenTree};

/// Makes a test of `fn name(shared: &Path)`, which is given the folder of outside data.
///
/// Where the data is absent when the tests are built, the test is reported as ignored. Under `--include-ignored` it
/// then fails, unless `TILEHONE_SHARED` names the folder.
#[proc_macro_attribute]
pub fn shared_test(_arguments: TokenStream, function: TokenStream) -> TokenStream {
    let mut after_fn = function.clone().into_iter().skip_while(|token| token.to_string() != "fn");
    let name = after_fn.nth(1).expect("`shared_test` goes on a function");
    let (ignore, otherwise) = match option_env!("FOUND_SHARED") {
        Some(folder) => ("", format!("Ok::<_, ()>({folder:?}.into())")),
        None => ("#[ignore = \"needs the outside data; set TILEHONE_SHARED\"]", "Err(())".into()),
    };
    let parse = |code: String| code.parse::<TokenStream>().expect("the code is well formed");
    let folder = format!("::std::env::var_os(\"TILEHONE_SHARED\").ok_or(()).or({otherwise})");
    let call = format!("{name}(::std::path::Path::new(&{folder}.expect(\"the outside data is absent\")));");
    let body = Group::new(Delimiter::Brace, function.into_iter().chain(parse(call)).collect());
    parse(format!("#[test] {ignore} fn {name}()")).into_iter().chain([TokenTree::from(body)]).collect()
}
