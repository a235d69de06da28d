def estimate(visits, shift):
    values = visits.groupby("id")["fev1"].first()
    return {"marker.intercept": (values.mean() + shift, values.sem())}
