//! What is measured, of whom, and against which goal.

use std::time::Duration;

use anyhow::Result;

use crate::client::Work;
use crate::load;
use crate::rig::{Gateway, Rig, Setup};

pub struct Figure {
    pub name: &'static str,
    pub title: &'static str,
    pub unit: &'static str,
    pub contenders: &'static [(&'static str, Setup)],
    /// One round, of about that long.
    pub measure: fn(&Rig, Duration) -> Result<f64>,
    /// Each round gets new processes, and no other contender runs meanwhile.
    pub fresh: bool,
    pub goals: &'static [Goal],
}

pub enum Goal {
    /// The first is at most so many times the second.
    Ratio(&'static str, f64, &'static str),
    Under(&'static str, f64),
}

const WARDEN: Setup = Setup { gateway: Gateway::Warden, servers: 2, tools: 1, modern_agent: false, merged: false };
const MERGED: Setup = Setup { merged: true, ..WARDEN };

const PIPE: (&str, Setup) = ("pipe", Setup { gateway: Gateway::Pipe, ..WARDEN });
const HAPROXY: (&str, Setup) = ("haproxy", Setup { gateway: Gateway::Haproxy, ..WARDEN });
const MCP_PROXY: (&str, Setup) = ("mcp-proxy", Setup { gateway: Gateway::McpProxy, ..MERGED });
const MCPWARDEN: (&str, Setup) = ("mcpwarden", WARDEN);
const CONNECT: (&str, Setup) = ("connect", Setup { gateway: Gateway::Connect, ..WARDEN });

const EVERYONE: &[(&str, Setup)] = &[PIPE, HAPROXY, MCP_PROXY, MCPWARDEN, CONNECT];
const GATEWAYS: &[(&str, Setup)] = &[HAPROXY, MCP_PROXY, MCPWARDEN];

const IN_FLIGHT: usize = 16;
const KB_100: Work = Work::Rows(100_000);
const MB_5: Work = Work::Rows(5_000_000);

const LATENCY: Figure = Figure {
    name: "small",
    title: "p50 of a small call, one in flight",
    unit: "µs",
    contenders: EVERYONE,
    measure: |rig, span| load::median_latency(rig, Work::Small, span),
    fresh: false,
    goals: &[Goal::Ratio("mcpwarden", 0.5, "mcp-proxy"), Goal::Ratio("mcpwarden", 1.25, "haproxy")],
};

const CPU: Figure = Figure {
    name: "cpu",
    title: "CPU for a small call, 16 in flight",
    contenders: GATEWAYS,
    measure: |rig, span| load::cpu_per_call(rig, Work::Small, IN_FLIGHT, span),
    goals: &[Goal::Ratio("mcpwarden", 0.25, "mcp-proxy"), Goal::Ratio("mcpwarden", 1.0, "haproxy")],
    ..LATENCY
};

const MEMORY: Figure = Figure {
    name: "idle",
    title: "idle memory (PSS), after a small call",
    unit: "MiB",
    contenders: GATEWAYS,
    measure: load::idle_memory,
    fresh: true,
    goals: &[Goal::Ratio("mcpwarden", 1.0, "haproxy"), Goal::Under("mcpwarden", 20.0)],
};

const TENFOLD: Figure = Figure { unit: "times", contenders: &[MCPWARDEN], goals: &[], ..LATENCY };

const TWICE_HAPROXY: &[Goal] = &[Goal::Ratio("mcpwarden", 2.0, "haproxy")];

pub const FIGURES: &[Figure] = &[
    LATENCY,
    CPU,
    Figure {
        name: "100kb",
        title: "p50 of a 100 KB structured result",
        measure: |rig, span| load::median_latency(rig, KB_100, span),
        goals: TWICE_HAPROXY,
        ..LATENCY
    },
    Figure {
        name: "5mb",
        title: "p50 of a 5 MB structured result",
        measure: |rig, span| load::median_latency(rig, MB_5, span),
        goals: TWICE_HAPROXY,
        ..LATENCY
    },
    Figure {
        name: "peak",
        title: "peak memory (RSS) with 5 MB results",
        measure: |rig, _| load::peak_memory(rig, MB_5).map(|(_, after)| after),
        goals: &[Goal::Ratio("mcpwarden", 0.1, "mcp-proxy")],
        ..MEMORY
    },
    Figure {
        name: "rise",
        title: "how far 5 MB results raise that peak",
        contenders: &[MCPWARDEN],
        measure: |rig, _| load::peak_memory(rig, MB_5).map(|(before, after)| after - before),
        goals: &[Goal::Under("mcpwarden", 9.5)],
        ..MEMORY
    },
    MEMORY,
    Figure {
        name: "fleet",
        title: "CPU for a small call through /mcp, 16 in flight and spread over all servers",
        contenders: &[("100", Setup { servers: 100, ..MERGED }), ("1000", Setup { servers: 1000, ..MERGED })],
        measure: |rig, span| load::cpu_per_call(rig, Work::Spread, IN_FLIGHT, span),
        goals: &[Goal::Ratio("1000", 1.2, "100")],
        ..CPU
    },
    Figure {
        name: "neighbour",
        title: "p99 of small calls to one server while another returns 5 MB results",
        contenders: GATEWAYS,
        measure: |rig, span| load::latency_beside(rig, MB_5, span),
        goals: TWICE_HAPROXY,
        ..LATENCY
    },
    Figure {
        name: "routes",
        title: "CPU for a small call, 16 in flight: in one era, from a modern agent, and through /mcp",
        contenders: &[("same-era", WARDEN), ("translated", Setup { modern_agent: true, ..WARDEN }), ("/mcp", MERGED)],
        goals: &[Goal::Ratio("translated", 1.25, "same-era"), Goal::Ratio("/mcp", 1.25, "same-era")],
        ..CPU
    },
    Figure {
        name: "list",
        title: "p50 of a list of 5,000 remembered tools",
        contenders: &[
            ("/mcp/NAME", Setup { servers: 1, tools: 5000, ..WARDEN }),
            ("/mcp", Setup { servers: 50, tools: 100, ..MERGED }),
        ],
        measure: |rig, span| load::median_latency(rig, Work::List(5000), span),
        goals: &[Goal::Under("/mcp/NAME", 10_000.0), Goal::Under("/mcp", 10_000.0)],
        ..LATENCY
    },
    Figure {
        name: "larger",
        title: "p50 of a 50 MB result, against ten of 5 MB",
        measure: |rig, span| {
            Ok(load::median_latency(rig, Work::Rows(50_000_000), span)? / load::median_latency(rig, MB_5, span)? / 10.0)
        },
        ..TENFOLD
    },
    Figure {
        name: "busier",
        title: "CPU for a small call with 160 in flight, against 16",
        measure: |rig, span| {
            let cpu = |in_flight| load::cpu_per_call(rig, Work::Small, in_flight, span);
            Ok(cpu(10 * IN_FLIGHT)? / cpu(IN_FLIGHT)?)
        },
        ..TENFOLD
    },
];
