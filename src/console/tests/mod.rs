mod behaviour;
mod fixture;
mod folding;
mod hosts;
mod navigation;
mod rewind;
mod screens;
mod supervisor;
