mod behaviour;
mod fixture;
mod folding;
mod hosts;
mod screens;
