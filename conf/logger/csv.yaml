# Every run writes metrics.csv. This option adds no other logger.
{}
