def estimate(plan):
    c = plan.constants
    return -min(c["TILE_M"],128)*min(c["TILE_N"],128) - 10*plan.design.style.preload - c.get("TILE_K",0)/1000 + c["TILE_M"]/100+c["TILE_N"]/100
