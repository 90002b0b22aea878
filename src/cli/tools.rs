//! Runs `tools` and `call`.

use serde_json::{Value, json};

use super::name::Name;
use super::output::{self, Format};
use super::schema::{self, SCHEMA};
use super::table::{self, Column, or_dash};
use super::{Context, wrong_reply};
use crate::control::Purpose;
use crate::model::{Moment, ToolName, clean_lines, units};
use crate::snapshot::{Arguments, CommandError, Query, Reply, ServerCommand, ToolCall, ToolView, elapsed};

#[derive(Clone, Debug, clap::Args)]
pub struct Tools {
    /// SERVER, or SERVER@INSTANCE
    name: Name,
    #[command(flatten)]
    format: Format,
}

#[derive(Clone, Debug, clap::Args)]
pub struct Call {
    /// SERVER, or SERVER@INSTANCE
    name: Name,
    /// The tool, as `tools` lists it
    tool: ToolName,
    /// Its arguments, as a JSON object
    #[arg(value_name = "JSON", default_value = "{}")]
    arguments: String,
    /// Pass a hold or an open breaker, to try a server before resetting it
    #[arg(long)]
    force: bool,
}

const COLUMNS: &[Column<ToolView, Moment>] = &[
    ("TOOL", |tool, _| tool.name.to_string()),
    ("CALLS", |tool, _| tool.calls.to_string()),
    ("ERRORS", |tool, _| tool.errors.to_string()),
    ("P95", |tool, _| or_dash(tool.p95.map(units::duration))),
    ("LAST OK", |tool, now| or_dash(tool.last_ok.map(|at| format!("{} ago", elapsed(*now - at))))),
    ("LAST ERROR", |tool, _| or_dash(tool.last_error_shown())),
];

pub async fn list(args: Tools, context: &Context) -> anyhow::Result<()> {
    let mut client = context.client(Purpose::Watch).await?;
    let target = args.name.resolve(client.snapshot())?;
    let Reply::Tools(tools) = client.ask(Query::Tools { target: target.clone() }).await? else {
        return Err(wrong_reply());
    };
    let now = client.snapshot().now;
    if args.format.json {
        let tools: Value = tools.iter().map(|tool| schema::tool(tool, now)).collect();
        output::json(&json!({"schema": SCHEMA, "tools": tools}))
    } else if tools.is_empty() {
        output::line(format!("{target} lists no tool."))
    } else {
        output::lines(table::render(COLUMNS, tools.iter().map(|tool| &tool.view), &now))
    }
}

pub async fn call(args: Call, context: &Context) -> anyhow::Result<()> {
    let arguments = Arguments::new(args.arguments);
    arguments.check()?;
    let mut client = context.client(Purpose::Operate).await?;
    let target = args.name.resolve(client.snapshot())?;
    let call = ToolCall { target, tool: args.tool.clone(), arguments, force: args.force };
    let Reply::Called(answer) = client.ask(ServerCommand::Call(call)).await? else { return Err(wrong_reply()) };
    let printed = output::line(clean_lines(answer.text.trim_end()));
    if answer.is_cut {
        output::note("mcpwarden: the result is too long, and was cut");
    }
    match answer.fault {
        Some(fault) => Err(CommandError::failed(format!("{} failed: {fault}", args.tool)).into()),
        None => printed,
    }
}
