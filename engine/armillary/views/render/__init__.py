"""From rows to pictures: aggregation, colours and HoloViews elements."""
