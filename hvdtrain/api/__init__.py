"""The public functions and the wiring behind them: config -> objects -> loop."""
