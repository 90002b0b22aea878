//! mcpwarden against a bare pipe, HAProxy and mcp-proxy, all before the same nearly free server.
//!
//!     cargo bench --bench gateways                         # every figure
//!     cargo bench --bench gateways -- cpu small --quick    # some, and roughly
//!
//! `haproxy` and `mcp-proxy` are looked for on PATH, and one that is missing is left out.
#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic, clippy::unreachable)]

mod client;
mod echo;
mod figures;
mod load;
mod rig;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::Parser;
use clap::builder::PossibleValuesParser;

use figures::{FIGURES, Figure, Goal};
use rig::Rig;

#[derive(Parser)]
struct Options {
    /// The figures to measure [default: all]
    #[arg(value_parser = PossibleValuesParser::new(FIGURES.iter().map(|figure| figure.name)))]
    figures: Vec<String>,
    /// Three short rounds, in place of five long ones
    #[arg(long)]
    quick: bool,
    /// Leaves out a contender, by its name in the results
    #[arg(long, value_name = "CONTENDER")]
    without: Vec<String>,
    /// The mcpwarden to measure
    #[arg(long, default_value = env!("CARGO_BIN_EXE_mcpwarden"))]
    binary: PathBuf,
    /// Cargo passes this.
    #[arg(long, hide = true)]
    bench: bool,
}

fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().collect();
    if let [_, first, rest @ ..] = &arguments[..]
        && first == echo::COMMAND
    {
        return echo::serve(rest);
    }
    let options = Options::parse();
    let is_wanted = |figure: &&Figure| options.figures.is_empty() || options.figures.iter().any(|it| it == figure.name);
    for figure in FIGURES.iter().filter(is_wanted) {
        report(figure, &measure(figure, &options)?);
    }
    Ok(())
}

/// Each contender's samples, in rising order. Rounds are interleaved, so that a drift in the machine hits all alike.
fn measure(figure: &Figure, options: &Options) -> Result<Vec<(&'static str, Vec<f64>)>> {
    let (rounds, span) = if options.quick { (3, Duration::from_millis(200)) } else { (5, Duration::from_millis(700)) };
    let mut entries = Vec::new();
    for (name, setup) in figure.contenders.iter().filter(|(name, _)| !options.without.iter().any(|it| it == name)) {
        match setup.gateway.program(&options.binary) {
            Some(program) => entries.push((*name, setup, program, None, Vec::new())),
            None => eprintln!("{name} is not on PATH, and is left out"),
        }
    }
    for _ in 0..rounds {
        for (name, setup, program, kept, samples) in &mut entries {
            let mut round = || {
                let rig = kept.take().map_or_else(|| Rig::start(setup, program), Ok)?;
                samples.push((figure.measure)(&rig, span)?);
                *kept = (!figure.fresh).then_some(rig);
                anyhow::Ok(())
            };
            round().with_context(|| format!("{} of {name}", figure.name))?;
        }
    }
    let sorted = |(name, .., mut samples): (_, _, _, _, Vec<f64>)| {
        samples.sort_by(f64::total_cmp);
        (name, samples)
    };
    Ok(entries.into_iter().map(sorted).collect())
}

fn report(figure: &Figure, results: &[(&str, Vec<f64>)]) {
    let (unit, median) = (figure.unit, |samples: &[f64]| samples[samples.len() / 2]);
    println!("\n{}: {}", figure.name, figure.title);
    for (name, samples) in results {
        let (least, most) = (samples[0], samples[samples.len() - 1]);
        println!("  {name:<14}{:>10.1} {unit}   ({least:.1} to {most:.1})", median(samples));
    }
    let of = |wanted: &str| results.iter().find(|(name, _)| *name == wanted).map(|(_, samples)| median(samples));
    let verdict = |met| if met { "met" } else { "MISSED" };
    for goal in figure.goals {
        match *goal {
            Goal::Ratio(ours, most, theirs) => {
                let Some(ratio) = of(ours).zip(of(theirs)).map(|(ours, theirs)| ours / theirs) else { continue };
                println!("  {ours} / {theirs} = {ratio:.2}, goal {most}: {}", verdict(ratio <= most));
            }
            Goal::Under(ours, most) => {
                let Some(value) = of(ours) else { continue };
                println!("  {ours}, goal {most} {unit}: {}", verdict(value <= most));
            }
        }
    }
}
