# Prints the values of NLME_FITS in tests/likelihood/test_serial.py. Run it from the root.
library(nlme)
visits <- read.csv("tests/data/serial/visits.csv")
for (method in c("REML", "ML")) {
  fit <- lme(
    y ~ time + x, visits, ~ time | id, method = method,
    correlation = corExp(c(0.7, 0.3), ~ time | id, nugget = TRUE),
    control = lmeControl(msTol = 1e-12, tolerance = 1e-10, msMaxIter = 500)
  )
  errors <- coef(fit$modelStruct$corStruct, unconstrained = FALSE)
  covariance <- getVarCov(fit)
  estimate <- c(
    fixef(fit), fit$sigma, 1 - errors[["nugget"]], errors[["range"]],
    sqrt(diag(covariance)), cov2cor(covariance)[1, 2]
  )
  for (values in list(logLik(fit), estimate, sqrt(diag(vcov(fit))), unlist(ranef(fit)[1, ]))) {
    cat(method, format(unname(c(values)), digits = 9), "\n")
  }
}
