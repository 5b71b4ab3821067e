"""HoloViews plots and the Panel explorer."""
