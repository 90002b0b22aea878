mod behaviour;
mod fixture;
mod screens;
