# Regenerate the synthetic trials and their nlme::gls fits: run `Rscript write_expected.R` here.
library(nlme)
set.seed(17)

simulate_trial <- function(times, unit, correlation, patient_count) {
  visit_count <- length(times)
  lags <- abs(outer(seq_len(visit_count), seq_len(visit_count), "-"))
  sds <- seq(0.6, 0.8, length.out = visit_count)
  root <- chol(correlation^sqrt(lags) * outer(sds, sds))
  do.call(rbind, lapply(seq_len(patient_count), function(id) {
    treated <- id %% 2
    age <- round(runif(1, 40, 70))
    fev1 <- 4 - 0.02 * age + (0.1 * treated - 0.2) * times / max(times) +
      drop(rnorm(visit_count) %*% root)
    # Dropout depends on the last value, and some visits are missed at random.
    stays <- cumprod(c(1, runif(visit_count - 1) < plogis(head(fev1, -1) - 0.7))) == 1
    attends <- stays & runif(visit_count) > 0.08
    data.frame(id, time = times, treated, age, fev1 = round(fev1 * unit, 4))[attends, ]
  }))
}

fit_trial <- function(name, trial) {
  write.csv(trial, paste0(name, ".csv"), row.names = FALSE, quote = FALSE)
  trial$visit <- as.integer(factor(trial$time))
  fit <- gls(fev1 ~ factor(time) * treated + age, trial,
    correlation = corSymm(form = ~ visit | id), weights = varIdent(form = ~ 1 | visit),
    control = glsControl(maxIter = 500, msMaxIter = 500, apVar = FALSE))
  ratios <- coef(fit$modelStruct$varStruct, unconstrained = FALSE, allCoef = TRUE)
  terms <- sub("factor\\(time\\)([0-9.]+)", "C(time)[\\1]", names(coef(fit)))
  times <- sort(unique(trial$time))
  pairs <- combn(times, 2)
  rbind(
    data.frame(trial = name, parameter = "loglik", estimate = c(logLik(fit)), se = NA),
    data.frame(trial = name, parameter = paste0("marker.", sub("(Intercept)", "intercept", terms, fixed = TRUE)),
      estimate = coef(fit), se = sqrt(diag(vcov(fit)))),
    data.frame(trial = name, parameter = sprintf("sd.visit[%g]", times),
      estimate = fit$sigma * ratios[as.character(seq_along(times))], se = NA),
    data.frame(trial = name, parameter = sprintf("corr.visit[%g].visit[%g]", pairs[1, ], pairs[2, ]),
      estimate = coef(fit$modelStruct$corStruct, unconstrained = FALSE), se = NA))
}

expected <- rbind(
  fit_trial("litres_years", simulate_trial(c(0, 0.25, 0.5, 1, 2), 1, 0.8, 80)),
  fit_trial("millilitres_weeks", simulate_trial(c(0, 4, 12, 26, 52), 1000, 0.997, 80)))
write.csv(expected, "expected.csv", row.names = FALSE, quote = FALSE)
