//! What `shapes` and `coverage` say about a model, beside its layers.

use tilehone_models::Model;

use crate::output;

/// Prints the reasons to doubt the model's layers, and the assumptions behind them.
pub fn assumptions(model: &Model) {
    model.warnings.iter().for_each(|warning| output::note(format_args!("warning: {warning}")));
    model.notes.iter().for_each(|note| output::note(format_args!("note: {note}")));
}

/// Names each layer that tilehone does not run, with the reason.
pub fn layers_not_run(model: &Model) {
    let layers = model.layers.iter().filter_map(|layer| Some((layer.name, layer.runs_as().err()?)));
    let mut by_reason: Vec<(&str, Vec<&str>)> = Vec::new();
    for (name, reason) in layers.chain(model.left_out.iter().map(|&name| (name, Model::UNQUANTIZED))) {
        match by_reason.iter_mut().find(|(other, _)| *other == reason) {
            Some((_, names)) if names.contains(&name) => {}
            Some((_, names)) => names.push(name),
            None => by_reason.push((reason, vec![name])),
        }
    }
    for (reason, names) in by_reason {
        output::note(format_args!("note: not run by tilehone: {} ({reason})", names.join(", ")));
    }
}

/// Names the layers that the plug-in takes only for few tokens.
pub fn token_limit(model: &Model, all_layers: bool) {
    let taken = model.layers.iter().filter(|layer| layer.runs_as().is_ok());
    let (mut names, mut limit) = (Vec::new(), None);
    for layer in taken.filter(|layer| layer.most_tokens.is_some()) {
        limit = layer.most_tokens;
        if !names.contains(&layer.name) {
            names.push(layer.name);
        }
    }
    if let Some(most) = limit {
        let advice = if all_layers { "" } else { "; they need no rows, unless --all-layers is given" };
        output::note(format_args!("note: run by tilehone for up to {most} tokens: {}{advice}", names.join(", ")));
    }
}
